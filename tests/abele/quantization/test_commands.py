"""`abele quantize` and `abele evaluate`."""

import json

import abele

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
