"""The contenders of language.py. Each is a context manager that gives a function from a prompt to one timed answer."""

import contextlib
import http.client
import inspect
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import devfw

NEW_TOKENS = 128
_START_SECONDS = 300


class Answer(NamedTuple):
    """`prompt_seconds` ends with the first token, and `decode_seconds` covers all the others."""

    tokens: list[int]
    prompt_seconds: float
    decode_seconds: float


Contender = Callable[[list[int]], Answer]


def _timed(tokens: Iterable[int]) -> Answer:
    start = time.perf_counter()
    made, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
    return Answer(list(made), times[0] - start, times[-1] - times[0])


@contextlib.contextmanager
def devfw_contender(path: Path, device: str, threads: int, context: int) -> Iterator[Contender]:
    def answer(prompt: list[int]) -> Answer:
        list(model.tokens([prompt[0] + 1], max_new_tokens=1))  # Or else the prompt would be found in the cache.
        return _timed(model.tokens(prompt, max_new_tokens=NEW_TOKENS, stop=()))

    settings = {"device": device, "precision": "fp16", "strict": True, "options": {"cpu": {"threads": threads}}}
    with devfw.LanguageModel(path, context=context, **settings) as model:
        yield answer


@contextlib.contextmanager
def transformers_contender(shape: str, threads: int) -> Iterator[Contender]:
    import torch
    import transformers
    from language_models import random_model

    torch.set_num_threads(threads)
    model = random_model(shape, torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Overlapping weights would stay in the processor's cache.

    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def greedy(prompt: list[int]) -> Iterator[int]:
        cache, tokens = {argument: transformers.DynamicCache(config=model.config)}, prompt
        for _ in range(NEW_TOKENS):
            logits = model(torch.tensor([tokens]), **cache, logits_to_keep=1).logits
            tokens = [int(logits.argmax())]
            yield tokens[0]

    with torch.inference_mode():
        yield lambda prompt: _timed(greedy(prompt))


def request(port: int, path: str, body: dict | None = None) -> dict:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise ConnectionError(f"the server answered {response.status}: {response.read()[:300]!r}")
        return json.load(response)


def _wait_until_ready(server: subprocess.Popen, port: int) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            return bool(request(port, "/health"))
        time.sleep(0.01)
    return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(command: list, port: int) -> Iterator[subprocess.Popen]:
    """A server of our own, on loopback, once it is ready. llama.cpp's libraries may lie beside its program."""
    libraries = os.pathsep.join(filter(None, [str(Path(command[0]).parent), os.environ.get("LD_LIBRARY_PATH")]))
    with tempfile.TemporaryFile() as log:
        environment = os.environ | {"LD_LIBRARY_PATH": libraries}
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        try:
            if not _wait_until_ready(process, port):
                log.seek(0)
                raise RuntimeError(f"the server did not start:\n{log.read()[-2000:].decode(errors='replace')}")
            yield process
        finally:
            process.kill()
            process.wait()


def llama_command(binary: Path, path: Path, port: int, device: str, threads: int, context: int, slots: int = 1) -> list:
    # A named device makes the server fail, and not fall back to the CPU, if it has no Vulkan.
    place = ["--device", "none"] if device == "cpu" else ["--device", "Vulkan0", "--n-gpu-layers", "999"]
    command = [binary, "--model", path, "--host", "127.0.0.1", "--port", port, "--ctx-size", context, *place]
    return [*command, "--threads", threads, "--parallel", slots, "--cache-ram", 0, "--offline"]


@contextlib.contextmanager
def llama_contender(binary: Path, path: Path, device: str, threads: int, context: int) -> Iterator[Contender]:
    """The times are the server's own, so they leave out HTTP."""

    def answer(prompt: list[int]) -> Answer:
        settings = {"temperature": 0, "top_k": 1, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        reply = request(port, "/completion", {"prompt": prompt, "n_predict": NEW_TOKENS, **settings})
        timings = reply["timings"]
        assert timings["prompt_n"] == len(prompt), timings
        return Answer(reply["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000)

    port = free_port()
    with server(llama_command(binary, path, port, device, threads, context), port):
        yield answer
