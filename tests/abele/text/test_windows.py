"""A long text is tokenised in pieces."""

import numpy as np
import pytest
from tokenizers import Tokenizer as Reference
from tokenizers import models, normalizers, pre_tokenizers, trainers

from abele.text import windows as texts
from abele.text.tokenizer import Tokenizer

WORDS = [" the", " cat", "'s", "\n", "\n\n", "   ", ".", "12345", " é", "第二行", "，", "</s>", " на"]
TEXT = "".join(np.random.default_rng(0).choice(WORDS, 6000))
STYLES = {
    "bytes": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False)},
    "space-first": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
    "tokens-across-words": {"normalizer": normalizers.Prepend("▁")},
}


@pytest.mark.parametrize("style", STYLES)
def test_the_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    reference = Reference(models.BPE())
    for name, part in STYLES[style].items():
        setattr(reference, name, part)
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["</s>"], show_progress=False)
    reference.train_from_iterator([TEXT], trainer)
    reference.save(str(tmp_path / "tokenizer.json"))
    expected, tokenizer, lengths = reference.encode(TEXT).ids, Tokenizer.from_folder(tmp_path), []

    def encode(text, encode=tokenizer.encode):
        lengths.append(len(text))
        return encode(text)

    monkeypatch.setattr(tokenizer, "encode", encode)
    monkeypatch.setattr(texts, "_PIECE_CHARACTERS", 200)
    monkeypatch.setattr(texts, "_MARGIN", 64)
    assert texts.tokens_of(TEXT, tokenizer).tolist() == expected
    assert max(lengths) < len(TEXT) / 5
    lengths.clear()
    assert texts.tokens_of(TEXT, tokenizer, 300).tolist() == expected[:300]
    assert sum(lengths) < len(TEXT) / 2
