"""The verbs that read a text file or stdin."""

import json
import os
import pty
import sys

import abele

TEXT = "Erste Zeile, 第二行.\n\nA third line that goes on for a while.\n" * 4


def test_quantize_then_evaluate_beside_the_original(run, folder, tmp_path):
    text, target = tmp_path / "a text.txt", tmp_path / "four bits"
    text.write_text(TEXT)
    status, table, _ = run("quantize", folder, target, "--calibration", text, "--context", 64)
    names = [line.split()[0] for line in table.splitlines()[:-1]]
    assert (status, names) == (0, ["Layer", "embedding", "layers.0", "layers.1", "head"])

    result = json.loads(run("evaluate", text, "--model", target, "--compare", "--json")[1])
    assert result["unquantised"]["perplexity"] == abele.load(folder, quantize=False).evaluate(TEXT).perplexity
    assert result["perplexity"] != result["unquantised"]["perplexity"]
    assert 4.5 < result["bits_per_weight"] < 8

    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run("evaluate", text, "--model", target)[1].startswith(f"Perplexity: {result['perplexity']:.3f}")
    text.write_bytes(TEXT.encode("utf-16"))
    assert "is not UTF-8" in run("evaluate", text, "--model", target)[0]
    assert "Cannot read" in run("evaluate", tmp_path / "absent.txt", "--model", target)[0]


def test_a_prompt_can_be_piped_in(run, folder, tmp_path, monkeypatch):
    arguments = ("--model", folder, "--max-tokens", 6, "--temperature", 0)
    (tmp_path / "prompt").write_bytes("One\r\nTwo\r\n\r\n".encode("utf-8-sig"))
    with (tmp_path / "prompt").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert run("generate", *arguments)[1] == run("generate", "One\nTwo", *arguments)[1]
        assert run("generate", *arguments)[0] == "abele: The prompt is empty."


def test_a_chat_remembers_until_it_is_cleared_and_survives_a_long_message(run, folder, monkeypatch):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Hi\n\n" + b"x" * 300 + b"\nAgain\n/clear\nHi\n/exit\n")
    with open(terminal) as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        status, printed, report = run("generate", "--model", folder, "--max-tokens", 3, "--seed", 0, "--json")
    os.close(keyboard)
    first, second, third = (json.loads(line.lstrip("> ")) for line in printed.splitlines()[:-1])
    assert second["prompt_tokens"] > 2 * first["prompt_tokens"]
    assert (third["text"], third["prompt_tokens"]) == (first["text"], first["prompt_tokens"])
    assert status == 0 and "too long" in report
