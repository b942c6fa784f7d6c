"""`abele quantize` and `abele evaluate`."""

import json

import gguf
import transformers

import abele
from tests.abele.adapters import with_random_adapter

TEXT = "Erste Zeile, 第二行.\n\nA third line that goes on for a while.\n" * 4


def test_quantize_then_evaluate_beside_the_original(run, small, tmp_path):
    folder, text, target = small[0], tmp_path / "a text.txt", tmp_path / "five bits"
    text.write_text(TEXT)
    status, table, _ = run("quantize", folder, target, "--calibration", text, "--context", 64, "--bits", 5)
    names = [line.split()[0] for line in table.splitlines()[:-1]]
    assert (status, names) == (0, ["Layer", "embedding", "layers.0", "layers.1", "head"])

    result = json.loads(run("evaluate", text, "--model", target, "--compare", "--json")[1])
    assert result["unquantised"]["perplexity"] == abele.load(folder, quantize=False).evaluate(TEXT).perplexity
    assert result["perplexity"] != result["unquantised"]["perplexity"]
    assert 4.8 < result["bits_per_weight"] <= 5
    printed = run("evaluate", text, "--model", target, "--compare")[1]
    assert f"KL divergence: mean {result['kl_divergence']:.4f}" in printed

    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("evaluate", text, "--model", target)[1].startswith(f"Perplexity: {result['perplexity']:.3f}")
    text.write_bytes(TEXT.encode("utf-16"))
    assert "is not UTF-8" in run("evaluate", text, "--model", target)[0]
    assert "Cannot read" in run("evaluate", tmp_path / "absent.txt", "--model", target)[0]


def test_a_name_that_ends_in_gguf_gives_a_gguf_file(run, small, tmp_path):
    arguments = "quantize", small[0], tmp_path / "small.GGUF", "--windows", 2, "--context", 64
    assert "cannot be 'abele'" in run(*arguments, "--format", "abele")[0]
    assert json.loads(run(*arguments, "--json")[1])["folder"] == str(tmp_path / "small.GGUF")
    assert [path.name for path in tmp_path.iterdir()] == ["small.GGUF"]
    assert "Q4_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(arguments[2]).tensors}
    assert "already exists" in run(*arguments)[0]


def test_an_adapter_that_is_named_as_the_model_is_applied(run, small, tmp_path):
    text, adapter = tmp_path / "text.txt", tmp_path / "adapter"
    text.write_text(TEXT)
    with_random_adapter(transformers.AutoModelForCausalLM.from_pretrained(small[0])).save_pretrained(adapter)

    def perplexity(*arguments):
        return json.loads(run("evaluate", text, "--no-quantize", "--json", *arguments)[1])["perplexity"]

    adapted = perplexity("--model", small[0], "--adapter", adapter)
    assert perplexity("--model", adapter) == adapted != perplexity("--model", small[0])
