import random

import pytest
import tokenizers

from abele.text.tokenizer import Tokenizer
from tests.abele.text.vocabularies import stored, write


def pieces_of(tmp_path, prompt, reply):
    ids = tokenizers.Tokenizer.from_str(stored("pieces")).token_to_id
    stream = Tokenizer.from_folder(write(tmp_path, "pieces")).stream([ids(piece) for piece in prompt])
    return [*(stream.push(ids(piece)) for piece in reply), stream.finish()]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        (["<s>", "▁a"], ["▁b", "▁c"], [" b", " c", ""]),
        (["<s>"], ["▁b", "</s>", "▁c"], ["b", "", " c", ""]),
        (["▁a"], ["x", "<0x0A>", "<0xE2>", "▁b"], ["x", "\n", "", "\ufffd b", ""]),
        (["▁a"], ["<0xE2>", "<0x82>", "<0xAC>", "<0xE2>"], ["", "", "€", "", "\ufffd"]),
        (["▁a", "<0xE2>"], ["<0x82>", "<0xAC>"], ["", "€", ""]),
        (["▁a"], ["<0xEF>", "<0xBF>", "<0xBD>"], ["", "", "\ufffd", ""]),
    ],
)
def test_a_reply_adds_its_own_characters_to_the_prompt(tmp_path, prompt, reply, expected):
    assert pieces_of(tmp_path, prompt, reply) == expected


def test_any_tokens_give_the_librarys_text_piece_by_piece(tmp_path):
    reference, tokenizer = (
        tokenizers.Tokenizer.from_str(stored("bytes")),
        Tokenizer.from_folder(write(tmp_path)),
    )
    choose = random.Random(0).choices
    for _ in range(200):
        # Some are past the vocabulary, as the rows that pad an embedding are.
        tokens, stream = choose(range(reference.get_vocab_size() + 8), k=12), tokenizer.stream()
        assert "".join(map(stream.push, tokens)) + stream.finish() == reference.decode(tokens)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_the_bytes_of_the_tokens_are_those_of_the_text(tmp_path, kind):
    tokenizer, text = Tokenizer.from_folder(write(tmp_path, kind)), "Hi  cafés 你\n🙂<｜User｜></s>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode().lstrip() == text
    assert tokenizer.stream(shown=[2]).push(2) == "</s>"
