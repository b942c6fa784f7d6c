"""`abele serve` beside llama.cpp's `llama-server`, on the same cores, one at a time.

python -m benchmarks.serving HuggingFaceTB/SmolLM2-360M-Instruct SmolLM2-360M-Instruct-Q4_0.gguf text.txt
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import THREADS, Result, in_turns, report

CLIENTS = 8
CHAT = "/v1/chat/completions"
_EDITED = "".join(
    f"def {name}_of(items):\n    total = 0\n    for item in items:\n        total += item.{name}\n"
    "    return total\n\n"
    for name in ("price", "weight", "volume", "count", "length", "height")
)


@dataclass(frozen=True)
class Reply:
    """Its `text`, and the seconds to its `first` token and to its `last`."""

    text: str
    tokens: int
    prompt_tokens: int
    first: float
    last: float

    @property
    def speed(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @contextlib.contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        ) as connection:
            data = None if body is None else json.dumps(body)
            connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def chat(self, turns: list[str], tokens: int, **settings: Any) -> Reply:
        """A greedy reply of so many `tokens`, streamed."""
        messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} | settings
        started, text, first = time.perf_counter(), "", 0.0
        with self.request(CHAT, body) as response:
            assert response.status == 200, response.read()
            for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                if piece := chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                    text, first = text + piece, first or time.perf_counter() - started
        usage, last = chunk["usage"], time.perf_counter() - started
        return Reply(text, usage["completion_tokens"], usage["prompt_tokens"], first or last, last)

    def megabytes(self) -> float:
        """Its memory, without the files that it maps."""
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1000


@contextlib.contextmanager
def started(*command: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process.pid)
            while not _is_ready(server):
                assert process.poll() is None, f"{command[0]} ended."
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_ready(server: Server) -> bool:
    with contextlib.suppress(ConnectionError), server.request("/health") as response:
        return response.status == 200
    return False


class Prompts:
    """Passages that never start alike, so that no cache holds them. Each server gets the same ones."""

    def __init__(self, text: str) -> None:
        self._words, self._random = text.split(), random.Random(0)

    def __call__(self, words: int) -> str:
        start = self._random.randrange(len(self._words) - words)
        return f"{self._random.randrange(10**6)}. {' '.join(self._words[start : start + words])}"


def many_clients(servers: dict[str, Server], text: str, tokens: int, rounds: int) -> Iterator[Result]:
    prompts, waits = {name: Prompts(text) for name in servers}, {name: list[float]() for name in servers}

    def total_speed(name: str) -> float:
        asked = [[f"{prompts[name](40)}\n\nWrite a story about this."] for _ in range(CLIENTS)]
        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as threads:
            replies = list(threads.map(lambda turns: servers[name].chat(turns, tokens), asked))
        waits[name].append(statistics.median(reply.first for reply in replies))
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - began)

    ours, peer = in_turns({name: lambda name=name: total_speed(name) for name in servers}, rounds).values()
    yield Result(
        f"{CLIENTS} clients, in all", f"{ours:.0f} tokens/s", f"llama-server, {peer:.0f}", ours / peer, 2
    )
    ours, peer = (statistics.median(values[1:]) for values in waits.values())
    yield Result("Their median first token", f"{ours:.2f} s", f"llama-server, {peer:.2f}", peer / ours, 1)


def second_turn(servers: dict[str, Server], text: str, words: int, rounds: int) -> Iterator[Result]:
    for name, server in servers.items():
        prompts, firsts, seconds = Prompts(text), [], []
        for _ in range(rounds):
            question = f"{prompts(words)}\n\nSummarise this."
            firsts.append(server.chat([question], 16))
            seconds.append(server.chat([question, firsts[-1].text, "Say more."], 2))
        first, second = (statistics.median(reply.first for reply in replies) for replies in (firsts, seconds))
        work = f"{name}: a second turn after {statistics.median(r.prompt_tokens for r in firsts):,.0f} tokens"
        yield Result(
            work, f"{second:.3f} s", f"the first, {first:.2f}", first / second, 10 * (name == "Abele")
        )


def speculation(servers: dict[str, Server], tokens: int, rounds: int) -> Iterator[Result]:
    file = f"\n\n```python\n{_EDITED}```"
    rename = "Rename `price_of` to `cost_of`, and print the whole file again, with all six functions."
    tasks = [
        ("Editing one function of a file", f"{file.lstrip()}\n\n{rename}", 2),
        ("Editing most of its lines", f"Copy this file, with `items` renamed to `rows`:{file}", 2),
        ("Free prose", "Write a long essay on the history of lighthouses.", 0.97),
    ]
    ours, peer = servers.values()
    for work, prompt, target in tasks:
        speeds = in_turns(
            {
                "guessing": lambda prompt=prompt: ours.chat([prompt], tokens).speed,
                "plain": lambda prompt=prompt: ours.chat([prompt], tokens, speculate=False).speed,
                "peer": lambda prompt=prompt: peer.chat([prompt], tokens).speed,
            },
            rounds,
        )
        against = f"plain, {speeds['plain']:.0f}; llama-server, {speeds['peer']:.0f}"
        yield Result(
            work, f"{speeds['guessing']:.0f} tokens/s", against, speeds["guessing"] / speeds["plain"], target
        )


def _one_of_many(server: Server, number: int) -> bool:
    """Whether a request got what it should. A regular expression makes each reply its request's number."""
    body = {"messages": [{"role": "user", "content": f"Say {number}."}], "max_tokens": 12}
    if number % 10 == 0:
        bad = [
            {"n": 0},
            {"regex": "("},
            {"unknown": 1},
            {"messages": [{"role": "user", "content": "a " * 10**5}]},
        ]
        with server.request(CHAT, body | bad[number // 10 % len(bad)]) as response:
            return response.status == 400
    if number % 10 == 1:
        with server.request(CHAT, body | {"stream": True, "max_tokens": 500, "ignore_eos": True}) as response:
            return response.readline().startswith(b"data: {")
    if number % 2:
        return server.chat([f"Say {number}."], 12, regex=str(number), ignore_eos=False).text == str(number)
    with server.request(
        "/v1/completions", {"prompt": f"{number}:", "regex": str(number), "echo": True}
    ) as response:
        return json.load(response)["choices"][0]["text"] == f"{number}:{number}"


def endurance(server: Server, requests: int) -> Iterator[Result]:
    right, memory = 0, []
    with ThreadPoolExecutor(CLIENTS) as threads:
        for start, end in itertools.pairwise(requests * part // 5 for part in range(6)):
            right += sum(threads.map(lambda number: _one_of_many(server, number), range(start, end)))
            memory.append(server.megabytes())
    yield Result(
        f"{requests:,} mixed requests", f"{right:,} right", f"{requests:,} sent", right / requests, 1
    )
    yield Result(
        "Memory after them",
        f"{memory[-1]:.0f} MB",
        f"after a fifth, {memory[0]:.0f}",
        memory[0] / memory[-1],
        0.95,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="what `abele serve` takes as --model")
    parser.add_argument("gguf", help="the same model for llama.cpp")
    parser.add_argument("text", type=Path, help="prose to take prompts from")
    parser.add_argument("--llama-server", default="llama-server", help="the program")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--words", type=int, default=1550, help="in the first turn; about 2,000 tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=10_000, help="in the long run; 0 for none")
    options = parser.parse_args()
    text = options.text.read_text()

    abele = [sys.executable, "-m", "abele", "serve", "--model", options.model]
    peer = [options.llama_server, "--model", options.gguf, "--threads", str(THREADS), "--log-disable"]
    with started(*abele) as ours, started(*peer, "--parallel", str(CLIENTS), "--ctx-size", "24576") as theirs:
        servers = {"Abele": ours, "llama-server": theirs}
        results = itertools.chain(
            many_clients(servers, text, options.tokens, options.rounds),
            second_turn(servers, text, options.words, options.rounds),
            speculation(servers, options.tokens, options.rounds),
        )
        report(results)
    if options.requests:
        # A small cache is full early, so that any later growth is a leak.
        with started(*abele, "--kv-cache", "200MB") as ours:
            report(endurance(ours, options.requests))


if __name__ == "__main__":
    main()
