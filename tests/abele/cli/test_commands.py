"""The `abele` command."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

import abele
from abele_kernels import available_kernels


def test_generate_streams_to_stdout_and_reports_on_stderr(run, folder):
    arguments = ("generate", "Hi", "--model", folder, "--max-tokens", 9, "--temperature", 0)
    status, text, report = run(*arguments)
    expected = abele.load(folder, int8_activations=True).generate("Hi", max_tokens=9, temperature=0).text
    assert (status, text) == (0, expected + "\n")
    assert report.startswith(
        "Quantising...\nCompiling...\nabele: The reply was cut short by --max-tokens 9.\n[9 "
    )

    reply = json.loads(run(*arguments, "--json")[1])
    assert (reply["text"], reply["tokens"], reply["kernel"]) == (expected, 9, available_kernels()[0])
    assert reply["tokens_per_second"] > 0 < reply["prompt_tokens_per_second"]


def test_devices_names_the_kernel_in_use(run, monkeypatch):
    monkeypatch.setenv("ABELE_KERNEL", "portable")
    assert "Device 0: cpu" in run("devices")[1]
    assert json.loads(run("devices", "--json")[1])["kernel"] == "portable"
    monkeypatch.setenv("ABELE_KERNEL", "abacus")
    assert run("devices")[0].startswith("abele: ABELE_KERNEL='abacus'")


def test_a_long_prompt_is_refused_before_compiling(run, folder):
    status, text, report = run("generate", "word " * 100, "--model", folder)
    assert status.startswith("abele: The prompt is too long") and not text and "Compiling" not in report


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does for a repository that is missing or gated, and hangs up on any other."""

    def do_HEAD(self):
        if code := {"missing": "RepoNotFound", "gated": "GatedRepo"}.get(self.path.split("/")[2]):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/missing", "the hub has no such model"),
        ("someone/gated", "is gated"),
        ("someone/unreachable", "could not be fetched from the hub"),
        ("./no/such/folder", "neither a folder nor the name of a model"),
    ],
)
def test_a_model_that_cannot_be_fetched_ends_with_one_message(tmp_path, name, message):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        environment |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "abele", "generate", "Hi", "--model", name]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        hub.shutdown()
    progress, error = ended.stderr.splitlines()
    assert (ended.returncode, ended.stdout, progress) == (1, "", "Downloading...")
    assert error.startswith(f"abele: {name} ") and message in error
