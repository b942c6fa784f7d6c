"""Exported files in llama.cpp itself, whose programs must be on the PATH."""

import itertools
import json
import subprocess

import numpy as np
import pytest
import transformers

import abele
from abele._progress import silent
from abele.checkpoints.gguf.splitting import PATTERNS
from abele.checkpoints.opening import open_checkpoint
from tests.abele.families import GGUF_FAMILIES
from tests.abele.gguf_files import WIDE, write_llama
from tests.abele.small_models import TOKENS, logits_of, make_model, make_tokenizer

pytestmark = pytest.mark.manual

TEXT = "It'S 12345 o'clock, isn't it?\n\n  camelCase and/or HTTPServer (x+y)^2 $5...\n\tDéjà vu 中文。 end  "


def their_logits(path, text):
    arguments = ["-m", path, "-p", text, "-c", "64", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    folder = path.with_suffix(".logits")
    subprocess.run(["llama-debug", *arguments, "--save-logits", "--logits-output-dir", folder], check=True)
    return np.fromfile(next(folder.glob(f"*{path.stem}.bin")), np.float32)


@pytest.mark.parametrize("kind", GGUF_FAMILIES)
def test_each_family_gives_the_logits_of_transformers(tmp_path, kind):
    reference, text = (
        make_model(tmp_path / "model", kind, **GGUF_FAMILIES[kind]),
        "The quick brown fox, twice over.",
    )
    abele.export(tmp_path / "model", tmp_path / "model.gguf")
    expected = logits_of(reference, make_tokenizer().encode(text))[-1]
    np.testing.assert_allclose(
        their_logits(tmp_path / "model.gguf", text), expected, atol=0.02 * expected.std()
    )


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q3_K_S", "IQ4_XS"])
def test_a_file_that_it_quantised_gives_what_transformers_reads_in_it(tmp_path, kind):
    make_model(tmp_path / "model", **WIDE)
    abele.export(tmp_path / "model", tmp_path / "float.gguf")
    subprocess.run(["llama-quantize", tmp_path / "float.gguf", tmp_path / "small.gguf", kind], check=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="small.gguf")
    found = abele.load(tmp_path / "small.gguf").logits(TOKENS)
    np.testing.assert_allclose(found, logits_of(reference, TOKENS), atol=1e-3)


@pytest.mark.parametrize("rules", PATTERNS)
def test_each_way_of_cutting_words(tmp_path, rules):
    # Every pair of neighbours can merge, so any other cut gives other tokens.
    letters = make_tokenizer().tokenize(TEXT)
    pairs = list(dict.fromkeys(itertools.pairwise(letters)))
    tokens = [*make_tokenizer().convert_ids_to_tokens(range(258)), *map("".join, pairs)]
    types = [1] * 256 + [3, 3] + [1] * len(pairs)
    entries = {"pre": rules, "tokens": tokens, "token_type": types, "merges": [*map(" ".join, pairs)]}
    write_llama(
        tmp_path, {"": "F32"}, {f"tokenizer.ggml.{k}": x for k, x in entries.items()}, vocab_size=len(tokens)
    )
    path = tmp_path / "small.gguf"
    printed = subprocess.check_output(["llama-tokenize", "-m", path, "--ids", "--log-disable", "-p", TEXT])
    assert open_checkpoint(str(path), silent).tokenizer.encode(TEXT, special_tokens=True) == json.loads(
        printed
    )
