"""The routes of the server."""

import asyncio
import functools
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from abele.generation.results import Generation
from abele.model import Model
from abele.server.chat import chat_job
from abele.server.completions import completion_job
from abele.server.errors import ApiError, as_api_error, json_response, to_json
from abele.server.guards import Access, guarded
from abele.server.job import Job, Json
from abele.server.metrics import CONTENT_TYPE, Metrics
from abele.server.parameters import Parameters
from abele.server.running import Queue, Run
from abele.text.tokenizer import Tokenizer

USUAL_QUEUE = 256
LARGEST_BODY = 4 * 2**20
_BODY_SECONDS = 30
_MOST_REPLIES = 128

_JobReader = Callable[[Parameters, Tokenizer, int, int], Job]


def create_app(model: Model, name: str, access: Access, queue: int = USUAL_QUEUE) -> ASGIApp:
    """Serves `model` as `name`, and its adapters under theirs, with at most `queue` replies at once."""
    service = _Service(model, name, queue)
    routes = [
        Route("/v1/chat/completions", functools.partial(service.complete, chat_job), methods=["POST"]),
        Route("/v1/completions", functools.partial(service.complete, completion_job), methods=["POST"]),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.model),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    return guarded(
        Starlette(routes=routes, exception_handlers={HTTPException: _refuse, ApiError: _refuse}), access
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code
        )
    return as_api_error(error).response()


@dataclass(frozen=True)
class _Order:
    """A `job`, for the model or adapter of this `name`, and how the client wants the answer."""

    job: Job
    name: str
    adapter: str | None
    streams: bool
    streams_usage: bool

    def heading(self) -> Json:
        identity, kind = f"{self.job.id_prefix}-{secrets.token_hex(12)}", self.job.objects[self.streams]
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self.name}


class _Service:
    def __init__(self, model: Model, name: str, queue: int) -> None:
        self._model, self._name, self._created = model, name, int(time.time())
        self._adapters: dict[str, str | None] = {name: None} | {each: each for each in model.adapter_names}
        self._queue, self._metrics = Queue(queue), Metrics()

    async def health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(self._model.load()), headers={"Content-Type": CONTENT_TYPE})

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._described, self._adapters))})

    async def model(self, request: Request) -> Response:
        return json_response(self._described(self._known(request.path_params["name"])))

    async def complete(self, read_job: _JobReader, request: Request) -> Response:
        try:
            body = await _body_of(request)
            # A request that is being read holds a place, so that a full queue refuses before any work.
            self._queue.enter(1)
            try:
                order = await asyncio.to_thread(self._order, read_job, body)
            finally:
                self._queue.leave(1)
            run = Run(order.job, order.streams, self._queue, self._metrics)
            await run.start(self._model, order.adapter, request.receive)
            if order.streams:
                headers = {"Cache-Control": "no-cache"}
                response: Response = StreamingResponse(_events(order, run), 200, headers, "text/event-stream")
            else:
                response = await _whole(order, run)
        except Exception as error:
            response = as_api_error(error).response()
        self._metrics.statuses[response.status_code] += 1
        return response

    def _order(self, read_job: _JobReader, body: bytes) -> _Order:
        given = Parameters.parse(body)
        name = self._known(given.take("model", str, default=self._name))
        streams, options = given.take("stream", bool, default=False), given.object("stream_options")
        if options and not streams:
            given.refuse("stream_options", "needs 'stream' to be true")
        streams_usage = options.take("include_usage", bool, default=False)
        options.allow_only("include_obfuscation", False)
        options.finish()
        tokenizer = self._model.tokenizer_of(self._adapters[name])
        job = read_job(given, tokenizer, self._model.context, min(_MOST_REPLIES, self._queue.limit))
        return _Order(job, name, self._adapters[name], streams, streams_usage)

    def _known(self, name: str) -> str:
        """A name is only ever looked up here: it is never opened or fetched."""
        if name in self._adapters:
            return name
        if name == os.path.basename(self._name.rstrip("/")):
            return self._name
        message = f"There is no model {name[:200]!r}. This server has {', '.join(self._adapters)}."
        raise ApiError(message, "model", 404, "model_not_found")

    def _described(self, name: str) -> Json:
        more = {"owned_by": "abele", "max_model_len": self._model.context}
        return {"id": name, "object": "model", "created": self._created} | more


async def _body_of(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {LARGEST_BODY:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(
            f"The body did not arrive whole within {_BODY_SECONDS} seconds.", status=408
        ) from error
    return bytes(body)


async def _whole(order: _Order, run: Run) -> Response:
    ended = {n: event async for batch in run.batches() for n, event in batch if isinstance(event, Generation)}
    job, generations = order.job, [ended[index] for index in range(len(ended))]

    def laid_out() -> Response:
        choices = [
            {"index": index} | job.new_choice(index // job.copies).whole(generation)
            for index, generation in enumerate(generations)
        ]
        return json_response(order.heading() | {"choices": choices, "usage": job.usage(generations)})

    # The log-probabilities of long prompts take a while.
    return await asyncio.to_thread(laid_out)


async def _events(order: _Order, run: Run) -> AsyncIterator[str]:
    """Server-sent events. Those that are ready together are sent together."""
    job, ended = order.job, dict[int, Generation]()
    heading = order.heading() | ({"usage": None} if order.streams_usage else {})
    choice_at = functools.cache(lambda index: job.new_choice(index // job.copies))
    try:
        async for batch in run.batches():
            ended |= {index: event for index, event in batch if isinstance(event, Generation)}
            chunks = [{"index": n} | chunk for n, event in batch for chunk in choice_at(n).chunks(event)]
            if chunks:
                yield "".join(_event(heading | {"choices": [chunk]}) for chunk in chunks)
        if order.streams_usage:
            yield _event(heading | {"choices": [], "usage": job.usage([ended[n] for n in sorted(ended)])})
    except Exception as error:
        run.cancel()
        yield _event(as_api_error(error).body())
    yield "data: [DONE]\n\n"


def _event(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"
