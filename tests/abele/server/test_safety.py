"""Who is refused, the limits, and how requests and the server end."""

import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import abele
from abele.cli import main
from abele.server.app import LARGEST_BODY
from tests.abele.server.requests import CHAT, fetch, metric, send, wait_until

PATH = "/v1/chat/completions"


@pytest.fixture
def gate(small, monkeypatch):
    """Generation stands still at its first event, until this is set."""
    gate, submit = threading.Event(), small.model.submit

    def held(prompt, settings, listener, **options):
        gate.requests.append(
            submit(prompt, settings, lambda event: (gate.wait(), listener(event)), **options)
        )
        return gate.requests[-1]

    gate.requests = []
    monkeypatch.setattr(small.model, "submit", held)
    yield gate
    gate.set()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Host": "127.0.0.1@page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_reach_it(url, headers, status):
    response = fetch(url, "/v1/models", **headers)
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, None)


def test_a_key_a_host_and_an_origin_can_be_given(serving):
    page, key = "https://page.example", {"Authorization": "Bearer secret"}
    with serving(key="secret", hosts=["Box.example:80"], origins=[page + "/"]) as url:
        assert [fetch(url, path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert fetch(url, PATH, CHAT, Authorization="Bearer sécret").status == 401
        response = fetch(url, "/v1/models", Host="box.example", Origin=page, **key)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, page)
        assert (
            fetch(url, PATH, method="OPTIONS", Origin=page, Access_Control_Request_Method="POST").status
            == 200
        )
        assert fetch(url, "/v1/models", Origin="https://other.example", **key).status == 403


def test_a_large_body_is_refused_before_it_is_read(url):
    assert fetch(url, PATH, b"", Content_Length=str(LARGEST_BODY + 1)).status == 413
    assert fetch(url, PATH, iter([b" " * (LARGEST_BODY + 1)])).status == 413


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(serving, gate, streams):
    with serving(queue=2) as url:
        try:
            leaving = send(
                url, PATH, CHAT | {"n": 2, "max_tokens": 100, "ignore_eos": True, "stream": streams}
            )
            wait_until(lambda: len(gate.requests) == 2)
            assert fetch(url, PATH, CHAT).status == 429
            leaving.close()
            wait_until(lambda: all(request.is_cancelled for request in gate.requests))
        finally:
            gate.set()
        wait_until(lambda: metric(url, 'replies_total{reason="cancelled"}') == 2)
        assert fetch(url, PATH, CHAT | {"n": 2}).status == 200


def test_a_failure_reaches_its_client_and_no_prompt_is_logged(small, url, monkeypatch, capfd):
    submit = small.model.submit

    def failing(prompt, settings, listener, **options):
        def changed(event):
            listener(
                ValueError(small.tokenizer.decode(prompt)) if isinstance(event, abele.Generation) else event
            )

        return submit(prompt, settings, changed, **options)

    monkeypatch.setattr(small.model, "submit", failing)
    whole, streamed = (
        fetch(url, "/v1/completions", {"prompt": "private", "stream": s}) for s in (False, True)
    )
    assert (whole.status, json.loads(whole.text)["error"]["type"]) == (500, "server_error")
    assert streamed.text.endswith(f"data: {whole.text}\n\ndata: [DONE]\n\n")
    logged = "".join(capfd.readouterr())
    assert "ValueError" in logged and "private" not in logged


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["abele", "serve", *arguments])
    monkeypatch.delenv("ABELE_API_KEY", raising=False)
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


def test_the_command_refuses_an_address_that_is_open_or_taken(url, monkeypatch):
    assert "needs --api-key" in run(monkeypatch, "--host", "0.0.0.0")
    assert "cannot be empty" in run(monkeypatch, "--api-key", "")
    assert "Address already in use" in run(monkeypatch, "--port", url.rpartition(":")[2])


def test_sigterm_lets_the_running_request_finish(small, gate, monkeypatch, capsys, request):
    for number in (signal.SIGINT, signal.SIGTERM):
        request.addfinalizer(lambda n=number, handler=signal.getsignal(number): signal.signal(n, handler))  # noqa: B008
    monkeypatch.setattr(abele, "load", lambda *_, **__: small.model)
    monkeypatch.setattr(small.model, "warm_up", lambda: None)

    def is_closed(url):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0

    def ask():
        printed = []
        wait_until(lambda: printed.append(capsys.readouterr().err) or "/v1" in "".join(printed))
        url = "".join(printed).split()[-1].removesuffix("/v1")
        try:
            connection = send(url, PATH, CHAT | {"ignore_eos": True})
            wait_until(lambda: gate.requests)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: is_closed(url))
            gate.set()
        return json.load(connection.getresponse())["usage"]["completion_tokens"]

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask)
        assert (run(monkeypatch, "--model", "small", "--port", "0") or 0, answer.result()) == (0, 2)
