"""From a file to windows."""

import numpy as np
import pytest

from abele import AbeleError
from abele.finetuning.chats import read_data
from abele.finetuning.data import Windows, cut
from abele.models.config import Config
from abele.models.registry import architecture_of
from abele.text.tokenizer import Tokenizer
from tests.abele.adapters import TEXT, chat, json_lines
from tests.abele.small_models import SIZE, make_tokenizer

CHATS = [chat("Hi", "Héllo\u2028there", "And?", "Bye"), chat("2 + 2", "4"), chat("Last", "Held")]
GOOD = json_lines(CHATS[:1])


@pytest.fixture
def windows_of(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    architecture = architecture_of(Config(SIZE | {"model_type": "llama"}, "config"))

    def windows_of(text, name="data.jsonl", context=None):
        (tmp_path / name).write_bytes(text.encode())
        return cut(read_data(tmp_path / name), Tokenizer.from_folder(tmp_path), architecture, context)

    return windows_of


def predicted(windows):
    return make_tokenizer().decode(windows.tokens[:, 1:][windows.counted[:, 1:]])


def test_a_text_is_cut_whole_and_its_end_is_held_out(windows_of):
    dataset = windows_of(TEXT, "data.txt", context=100)
    texts = make_tokenizer().batch_decode([*dataset.training.tokens, *dataset.held_out.tokens])
    assert texts == [
        *(TEXT[start : start + 100] for start in range(0, 500, 100)),
        TEXT[-200:-100],
        TEXT[-100:],
    ]


@pytest.mark.parametrize(("length", "context", "held_out"), [(32, 16, 1), (600, 60, 1), (90_000, 200, 32)])
def test_the_window_suits_the_text_and_the_model(windows_of, length, context, held_out):
    assert windows_of("x" * length, "data.txt").held_out.tokens.shape == (held_out, context)


@pytest.mark.parametrize("context", [None, 8])
def test_only_the_replies_of_a_chat_count(windows_of, context):
    dataset = windows_of(json_lines(CHATS), context=context)
    assert predicted(dataset.training) == " Héllo\u2028there</s>\n Bye</s>\n 4</s>\n"
    assert predicted(dataset.held_out) == " Held</s>\n"


def test_a_chat_has_the_tokens_of_its_template(windows_of):
    expected = make_tokenizer().apply_chat_template(CHATS[0])["input_ids"]
    assert windows_of(json_lines(CHATS)).training.tokens[0].tolist() == expected


def test_chats_read_alike_however_they_were_saved(windows_of):
    clean = json_lines(CHATS)
    untidy = "\ufeff\r\n" + clean.replace("\n", " \r\n\r\n").replace('"user"', '"User"')
    bare = clean.replace('{"messages": ', "").replace("]}", "]").rstrip()
    forms = [(clean, "a.jsonl"), (untidy, "B.JSONL"), (untidy, "c.txt"), (bare, "d")]
    assert len({windows_of(*form).digest() for form in forms}) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', " is not valid JSON"),
        ("[" * 100_000, " is not valid JSON"),
        ('{"text": "Hi"}', " has no list of messages"),
        ('{"messages": ["Hi"]}', ', message 1 needs a "role"'),
        ('[{"role": "user", "content": null}]', ', message 1 needs a "content"'),
        ('[{"role": "human", "content": "Hi"}]', ", message 1 has the role 'human'"),
        ('[{"role": "user", "content": "Hi"}]', " has no reply"),
        ('[{"role": "user", "content": "\\ud800"}]', ": The text is not valid UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_reported_by_its_number(windows_of, line, message):
    with pytest.raises(AbeleError, match=f"data.jsonl, line 3{message}"):
        windows_of(f"{GOOD}\r\n{line}\n{GOOD}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", "data.txt"), "too little text: 0 tokens"),
        ((TEXT[:150], "data.txt", 100), "too little text: 150 tokens"),
        ((GOOD,), "too little data"),
        ((TEXT, "data.txt", 201), "from 2 to 200"),
    ],
)
def test_data_that_cannot_fill_the_windows_is_refused(windows_of, arguments, message):
    with pytest.raises(AbeleError, match=message):
        windows_of(*arguments)


def test_each_pass_takes_every_window_once_in_a_new_order():
    windows = Windows(np.arange(9)[:, None], np.ones((9, 1), bool))
    first, second = np.concatenate([windows.batch(step, 2, seed=0).tokens for step in range(9)]).reshape(2, 9)
    assert sorted(first) == sorted(second) == list(range(9))
    assert list(first) != list(second)
