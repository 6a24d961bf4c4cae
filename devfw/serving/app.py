"""The ASGI application."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from devfw.errors import Error, InputError
from devfw.language.answer import Part
from devfw.language.engine import Engine, TooLong
from devfw.serving.replies import ChatReply, Json, Reply, TextReply
from devfw.serving.requests import ChatRequest, Refusal, Request, TextRequest
from devfw.serving.worker import Job, Worker

LARGEST_BODY = 8 << 20
_BODY_SECONDS = 60
_SHARED_BLOCK = 16  # To the token, the count of cached tokens would let a client guess another's prompt one by one.
_MOST_CHARACTERS_A_TOKEN = 128  # On average. A text beyond that is too long, without the seconds that tokenizing takes.
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_log = logging.getLogger(__name__)
Asked = TypeVar("Asked", bound=Request)


class Service:
    """The model is listed under the first of `names`. Up to `queue` requests may wait for a slot."""

    def __init__(self, engine: Engine, names: Sequence[str], api_key: str | None, queue: int) -> None:
        self._engine, self._tokenizer, self._names = engine, engine.source.tokenizer, names
        self._api_key, self._places = api_key, engine.slots + queue
        self._card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "devfw"}
        self._card["max_model_len"] = engine.context
        engine.batch.block = _SHARED_BLOCK
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/completions", self._completions, methods=["POST"]),
        ]
        handlers = dict.fromkeys((Refusal, Error, HTTPException, ClientDisconnect, Exception), _refuse)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _app: Starlette) -> AsyncIterator[None]:
        self._worker = Worker(self._engine)
        with contextlib.closing(self._worker):
            yield

    async def _health(self, _http: Http) -> Response:
        return _json({"status": "ok", "requests": self._worker.load, "slots": self._engine.slots})

    async def _models(self, http: Http) -> Response:
        self._check_key(http)
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, http: Http) -> Response:
        self._check_key(http)
        self._check_name(http.path_params["name"])
        return _json(self._card)

    async def _chat_completions(self, http: Http) -> Response:
        return await self._complete(http, ChatRequest, self._chat_reply)

    async def _completions(self, http: Http) -> Response:
        return await self._complete(http, TextRequest, self._text_reply)

    def _check_key(self, http: Http) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if self._api_key is not None and not (
            hmac.compare_digest(given.strip().encode("latin-1"), self._api_key.encode()) and scheme.lower() == "bearer"
        ):
            raise Refusal(
                401, "the API key is wrong or missing. Send it as: Authorization: Bearer KEY", "invalid_api_key"
            )

    def _check_name(self, name: str | None) -> None:
        if name and name not in self._names:
            problem = f"there is no model {name[:100]!r} here. This server has {self._names[0]!r}."
            raise Refusal(404, problem, "model_not_found", "model")

    def _check_room(self) -> None:
        if self._worker.load >= self._places:
            raise Refusal(429, "the queue is full. Try again in a moment.", "queue_full")

    def _check_size(self, characters: int) -> None:
        if characters > _MOST_CHARACTERS_A_TOKEN * (context := self._engine.context):
            raise TooLong(
                f"the prompt is too long: it has {characters} characters, and the context holds {context} tokens"
            )

    def _chat_reply(self, asked: ChatRequest) -> Reply:
        if not self._tokenizer.has_template:
            raise Refusal(400, "this model has no chat template. Use /v1/completions.", param="messages")
        messages = asked.conversation()
        self._check_size(sum(len(message["content"]) + _MOST_CHARACTERS_A_TOKEN for message in messages))
        most = asked.max_tokens if asked.max_completion_tokens is None else asked.max_completion_tokens
        tokens, logprobs = self._tokenizer.encode(messages, raw=False), asked.top_logprobs if asked.logprobs else None
        answer = self._engine.answer(tokens, asked.sampling(most), asked.ending(), as_text=True, logprobs=logprobs)
        return ChatReply(answer, self._names[0], self._tokenizer)

    def _text_reply(self, asked: TextRequest) -> Reply:
        prompt, sampling = asked.only_prompt(), asked.sampling(asked.max_tokens)
        self._check_size(len(prompt))
        tokens = self._tokenizer.encode(prompt, raw=True) if isinstance(prompt, str) else prompt
        answer = self._engine.answer(tokens, sampling, asked.ending(), as_text=True, logprobs=asked.logprobs)
        opening = "" if not asked.echo else prompt if isinstance(prompt, str) else self._tokenizer.text_of(prompt)
        return TextReply(answer, self._names[0], self._tokenizer, opening)

    async def _complete(self, http: Http, kind: type[Asked], reply_to: Callable[[Asked], Reply]) -> Response:
        def prepared(body: bytes) -> tuple[Asked, Reply]:
            asked = kind.read(body)
            self._check_name(asked.model)
            return asked, reply_to(asked)

        self._check_key(http)
        body = await _body(http)
        self._check_room()
        asked, reply = await run_in_threadpool(prepared, body)
        self._check_room()  # Others may have come meanwhile.
        respond = functools.partial(_stream, usage=asked.stream_options.include_usage) if asked.stream else _whole
        return _WhileConnected(self._worker.submit(reply.answer), reply, respond)


class _WhileConnected(Response):
    """Gives up the job's place as soon as the client leaves, whether or not anything is being sent."""

    def __init__(self, job: Job, reply: Reply, respond: Callable[[Job, Reply], Awaitable[Response]]) -> None:
        self._job, self._reply, self._respond = job, reply, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._job.answer.is_over = True
            self._job.news.set()

        watcher = asyncio.create_task(watch())
        try:
            response = await self._respond(self._job, self._reply)
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)
        finally:
            self._job.answer.is_over = True
            watcher.cancel()


async def _news(job: Job) -> list[Part]:
    """The parts that have come, and none only at the end."""
    answer = job.answer
    while not (answer.is_over or answer.ready):
        await job.news.wait()
        job.news.clear()
    if answer.error and not answer.ready:
        raise answer.error
    return [answer.ready.popleft() for _ in range(len(answer.ready))]


async def _whole(job: Job, reply: Reply) -> Response:
    parts = []
    while news := await _news(job):
        parts += news
    return _json(reply.whole(parts))


async def _stream(job: Job, reply: Reply, *, usage: bool) -> Response:
    """The status waits for the first token, so that a failure up to there has its own."""

    async def events(parts: list[Part]) -> AsyncIterator[str]:
        try:
            while parts:
                yield "".join(_event(reply.chunk([part])) for part in parts if part.text or part.score)
                parts = await _news(job)
        except Exception as error:
            yield _event(_error(_refusal(error)))
            return
        yield _event(reply.chunk([], job.answer.finish_reason))
        yield (_event(reply.usage_chunk()) if usage else "") + "data: [DONE]\n\n"

    return StreamingResponse(
        events(await _news(job)), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
    )


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def _body(http: Http) -> bytes:
    too_large = Refusal(413, f"the body is over the limit of {LARGEST_BODY:,} bytes", "request_too_large")
    if int(http.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in http.stream():
                body += piece
                if len(body) > LARGEST_BODY:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case ClientDisconnect():
            return Refusal(400, "the client has left")
        case InputError():
            return Refusal(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None)
    _log.error("a request failed: %s", error, exc_info=not isinstance(error, Error))
    return Refusal(500, str(error) if isinstance(error, Error) else "the server failed. Its log says why.")


def _error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


async def _refuse(_http: Http, error: Exception) -> Response:
    refusal = _refusal(error)
    headers = error.headers if isinstance(error, HTTPException) else _ERROR_HEADERS.get(refusal.status)
    return _json(_error(refusal), refusal.status, headers)
