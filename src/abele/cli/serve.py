"""`abele serve`."""

import os
import sys
from typing import Annotated

from typer import Option

import abele
from abele.cli import _common, _generating
from abele.cli._common import ProgressDisplay, checked_kernel
from abele.errors import AbeleError
from abele.generation.generator import USUAL_BATCH
from abele.loading import resolve
from abele.server.app import USUAL_QUEUE, create_app
from abele.server.guards import Access
from abele.server.listening import Listener, http_server, stop_on_signals


def serve(
    model: _common.Model = None,
    revision: _common.Revision = None,
    name: Annotated[str | None, Option(help="What requests call the model.", show_default="--model")] = None,
    adapter: Annotated[list[str] | None, Option(help="FOLDER or NAME=FOLDER. May be repeated.")] = None,
    host: Annotated[str, Option(help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="ABELE_API_KEY", help="What requests must bear.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="A further name that clients reach it by.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web page's origin that may call it.")] = None,
    max_batch: Annotated[int, Option(min=1, help="The most replies that run together.")] = USUAL_BATCH,
    max_queue: Annotated[int, Option(min=1, help="The most replies that run or wait.")] = USUAL_QUEUE,
    kv_cache: _generating.KvCache = None,
    kv_cache_bits: _generating.KvCacheBits = None,
    draft: _generating.Draft = None,
    quantize: _common.Quantize = True,
    dtype: _common.Dtype = None,
    int8_activations: _common.Int8Activations = True,
) -> None:
    """Serve a language model over OpenAI's protocol, to many clients at once."""
    checked_kernel()
    access = Access(api_key, [host, *(allow_host or ())], allow_origin or ())
    listener, adapters = Listener(host, port, access), _named(adapter or [])
    if model is None:
        model, _ = resolve(None, next(iter(adapters.values()), None))
    name = name or model
    if name in adapters:
        raise AbeleError(f"The model and an adapter are both named {name}. Give the adapter as NAME=FOLDER.")
    with ProgressDisplay() as progress:
        loaded = abele.load(
            model,
            revision=revision,
            quantize=quantize,
            dtype=dtype,
            int8_activations=int8_activations,
            adapters=adapters,
            draft=draft,
            kv_cache_bytes=_generating.bytes_in(kv_cache),
            kv_cache_bits=kv_cache_bits,
            max_batch=max_batch,
            progress=progress,
        )
        loaded.warm_up()
    server = http_server(create_app(loaded, name, access, max_queue))
    stop_on_signals(server)
    print(f"Serving {', '.join([name, *adapters])} at {listener.listen()}/v1", file=sys.stderr, flush=True)
    listener.serve(server)


def _named(adapters: list[str]) -> dict[str, str]:
    folders = {}
    for given in adapters:
        name, _, folder = given.partition("=")
        if os.path.isdir(os.path.expanduser(given)) or not (name and folder):
            name, folder = os.path.basename(os.path.abspath(given)), given
        if name in folders:
            raise AbeleError(f"Two adapters are named {name}. Give each as NAME=FOLDER.")
        folders[name] = folder
    return folders
