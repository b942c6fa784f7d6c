"""The verbs that read stdin."""

import io
import json
import os
import pty
import sys

import abele


def test_a_prompt_can_be_piped_in(run, folder, tmp_path, monkeypatch):
    arguments = ("--model", folder, "--max-tokens", 6, "--temperature", 0)
    (tmp_path / "prompt").write_bytes("One\r\nTwo\r\n\r\n".encode("utf-8-sig"))
    with (tmp_path / "prompt").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert run("generate", *arguments)[1] == run("generate", "One\nTwo", *arguments)[1]
        assert run("generate", *arguments)[0] == "abele: The prompt is empty."
        os.lseek(piped.fileno(), 0, os.SEEK_SET)
        both, typed = (
            run("generate", text, *arguments, "--json")[1] for text in ("Sum:", "Sum:\n\nOne\nTwo")
        )
        assert both.partition("finish_reason")[0] == typed.partition("finish_reason")[0]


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


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(run, folder, monkeypatch):
    def generate(_, messages, on_text, **settings):
        asked.append([(message["role"], message["content"]) for message in messages])
        on_text("So far")
        raise KeyboardInterrupt

    asked = []
    monkeypatch.setattr(abele.Model, "generate", generate)
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n/clear\nThree\n"))
    assert run("chat", "--model", folder, "--no-quantize", "--system", "Be brief.")[0] == 0
    system = "system", "Be brief."
    assert asked[1:] == [
        [system, ("user", "One"), ("assistant", "So far"), ("user", "Two")],
        [system, ("user", "Three")],
    ]
