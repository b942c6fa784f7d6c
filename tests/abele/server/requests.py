"""Requests that the `openai` client would not send."""

import http.client
import json
import time

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def send(url, path, body=None, **headers):
    """A connection whose request has been sent."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(headers.pop("method", "GET" if body is None else "POST"), path, data, headers)
    return connection


def fetch(url, path, body=None, **headers):
    """The response, with its `text`."""
    connection = send(url, path, body, **headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def metric(url, name):
    lines = dict(line.rsplit(" ", 1) for line in fetch(url, "/metrics").text.splitlines())
    return float(lines.get(f"abele_{name}", 0))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
