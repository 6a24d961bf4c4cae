"""The server, through the official client, on loopback."""

import contextlib
import gc
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.language.decoder import Decoder
from devfw.serving import server
from devfw.serving.app import LARGEST_BODY, Service
from tests.language.test_stored import WITHOUT_TORCH, save
from tests.language.tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client, of /v1/completions.

KEY, SLOTS, QUEUE = "secret", 4, 28
LETTERS = dict.fromkeys(tiny_tokenizer()("abcdefgh").input_ids, 30)  # Their text gives the same tokens again.


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = save(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("model"))
    CliRunner().invoke(app, ["convert", str(folder), str(folder / "tiny.dfw")])
    return folder / "tiny.dfw"


@pytest.fixture(scope="module")
def alone(file):
    with devfw.LanguageModel(file, device="reference", context=100) as model:
        yield model


def client_at(url):
    return openai.OpenAI(
        base_url=url, api_key=KEY, max_retries=0, timeout=120, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


@pytest.fixture(scope="module")
def client(file):
    model = devfw.LanguageModel(file, device="reference", context=100, slots=SLOTS)
    running = server.server_of(Service(model._engine, ["tiny"], KEY, QUEUE))
    with model, server.listen("127.0.0.1", 0) as listener, client_at(server.url(listener)) as made:
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        yield made
        running.should_exit = True
        thread.join()


@pytest.fixture
def gate(monkeypatch):
    """The model stands still until this is set."""
    opened, read = threading.Event(), Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda *args, **more: opened.wait(120) and read(*args, **more))
    yield opened
    opened.set()


def said(text):
    return [{"role": "user", "content": text}]


def chat(client, text="Hi", **more):
    return client.chat.completions.create(**{"model": "tiny", "messages": said(text), "temperature": 0} | more)


def sent(client, path, body=None, **headers):
    """A connection whose request is on its way."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=120)
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def raw(*args, **headers):
    with contextlib.closing(sent(*args, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_for_load(client, count):
    deadline = time.monotonic() + 60
    while raw(client, "/health", Authorization="")[1]["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1.5, "top_p": 0.9, "seed": 3, "presence_penalty": 1, "frequency_penalty": 1}],
)
def test_a_chat_is_the_same_whole_streamed_and_from_python(client, alone, settings):
    more = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    wanted = alone.complete("Hi", max_new_tokens=20, **settings, **more)
    reply = chat(client, max_completion_tokens=20, extra_body=more, **settings)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", wanted.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 20, 24)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(client, max_tokens=20, extra_body=more, **streaming, **settings)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage.total_tokens) == ("assistant", [], 24)
    assert len(chunks) > 5


def test_a_text_is_continued_and_stopped(client, alone):
    def complete(prompt="Once", **more):
        return client.completions.create(model="tiny", prompt=prompt, temperature=0, logit_bias=LETTERS, **more)

    wanted = alone.generate("Once", raw=True, max_new_tokens=16, logit_bias=LETTERS)
    assert complete().choices[0].text == "".join(chunk.choices[0].text for chunk in complete(stream=True)) == wanted
    assert complete([tiny_tokenizer()("Once").input_ids], echo=True).choices[0].text == "Once" + wanted
    (stopped,) = complete(stop=["zz", wanted[5:7]]).choices
    assert (stopped.text, stopped.finish_reason) == (wanted[: wanted.index(wanted[5:7])], "stop")
    (ended,) = chat(client, logit_bias={2: 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    assert chat(client, "x" * 90, extra_body={"ignore_eos": True}).usage.total_tokens == 100


def test_log_probabilities_come_in_both_forms(client, alone):
    wanted = alone.complete("Hi", max_new_tokens=4, logprobs=3).logprobs
    content = chat(client, max_tokens=4, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [[top.logprob for top in each.top_logprobs] for each in content] == [
        pytest.approx(list(score.top.values()), abs=1e-4) for score in wanted
    ]
    assert all(each.bytes == each.top_logprobs[0].bytes for each in content)
    asked = {"model": "tiny", "prompt": "<user>Hi<assistant>", "temperature": 0, "max_tokens": 4, "logprobs": 3}
    found = client.completions.create(**asked).choices[0].logprobs
    assert found.token_logprobs == pytest.approx([score.logprob for score in wanted], abs=1e-4)
    assert (found.tokens, list(map(len, found.top_logprobs))) == ([each.token for each in content], [3] * 4)


def test_a_second_turn_finds_the_first_in_the_cache(client):
    first = chat(client, "A question", max_tokens=1, logit_bias=LETTERS)
    chat(client, "Someone else", max_tokens=3)
    second = chat(
        client, messages=[*said("A question<assistant>"), first.choices[0].message, *said("More")], max_tokens=1
    )
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 12]


def test_the_count_of_cached_tokens_does_not_spell_out_a_prompt(client):
    chat(client, "The password is swordfish, and tell no one.", max_tokens=1)
    guesses = [chat(client, f"The password is {guess}", max_tokens=1) for guess in ("sw", "tw")]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in guesses] == [16, 16]


@pytest.mark.parametrize(
    ("asked", "status", "param", "code"),
    [
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, None, "invalid_api_key"),
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"messages": said("x" * 200)}, 400, None, "context_length_exceeded"),
        ({"messages": said("x" * 2_000_000), "stream": True}, 400, None, "context_length_exceeded"),
        ({"messages": said("x" * LARGEST_BODY)}, 413, None, "request_too_large"),
        ({"messages": []}, 400, "messages", "invalid_value"),
        (
            {"messages": said([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            400,
            "messages",
            "unsupported_value",
        ),
        ({"n": 2}, 400, "n", "unsupported_value"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools", "unsupported_value"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format", "unsupported_value"),
        ({"temperature": -1}, 400, "temperature", "invalid_value"),
        ({"max_tokens": "3"}, 400, "max_tokens", "invalid_value"),
        ({"top_logprobs": 2}, 400, "top_logprobs", "invalid_value"),
        ({"logit_bias": {"9999": 1}}, 400, None, None),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, 400, "logit_bias", "unsupported_value"),
        ({"extra_body": {"temprature": 1}}, 400, "temprature", "unknown_parameter"),
    ],
)
def test_each_error_has_its_status_and_form(client, asked, status, param, code):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, **asked)
    assert (caught.value.status_code, caught.value.param, caught.value.code) == (status, param, code)
    assert caught.value.body["message"] and caught.value.type


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *(("/v1/completions", body, 400) for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}')),
        *(("/v1/completions", b'{"prompt": %s}' % prompt, 400) for prompt in (b"[]", b"[-1]", b'["a", "b"]')),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400),
        ("/v1/completions", [b" " * (1 << 20)] * 9, 413),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_so_has_what_the_client_would_never_send(client, path, body, status):
    found, content = raw(client, path, body)
    assert (found, set(content["error"])) == (status, {"message", "type", "param", "code"})


def test_a_failure_of_the_model_reaches_its_client_and_spoils_nothing(client, alone, monkeypatch):
    def fail(*_, **__):
        raise devfw.OutOfMemory("no room")

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "decode", fail)
        with pytest.raises(openai.InternalServerError, match="no room"):
            chat(client, "Fail")
        with pytest.raises(openai.APIError, match="no room"):
            list(chat(client, "Fail", stream=True))
    assert chat(client, "Fail", max_tokens=5).choices[0].message.content == alone.generate("Fail", max_new_tokens=5)


def test_a_full_queue_refuses_and_those_who_hang_up_free_their_places(client, gate):
    bodies = [json.dumps({"prompt": "Wait", "stream": number % 2 == 0}) for number in range(SLOTS + QUEUE)]
    waiting = [sent(client, "/v1/completions", body) for body in bodies]
    wait_for_load(client, SLOTS + QUEUE)
    with pytest.raises(openai.RateLimitError):
        chat(client)
    for connection in waiting:
        connection.close()
    wait_for_load(client, 0)
    gate.set()
    assert chat(client, max_tokens=1).choices


def crowd(client):
    """32 clients at once. Every fourth hangs up after its first piece."""

    def ask(number):
        settings = {"max_tokens": 6 + number % 7, "temperature": number % 2, "seed": number}
        with chat(client, "The same for all of them. " * (number % 3) + str(number), stream=True, **settings) as stream:
            pieces = (chunk.choices[0].delta.content for chunk in stream)
            return next(pieces) if number % 4 == 3 else "".join(pieces)

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, range(32)))
    wait_for_load(client, 0)
    return answers


def test_32_clients_get_what_they_would_get_alone(client, alone):
    for number, answer in enumerate(crowd(client)):
        settings = {"max_new_tokens": 6 + number % 7, "temperature": number % 2, "seed": number}
        pieces = alone.stream("The same for all of them. " * (number % 3) + str(number), **settings)
        assert answer == (next(pieces) if number % 4 == 3 else "".join(pieces))


@pytest.mark.slow
def test_memory_stays_flat(client):
    def held_after(rounds):
        for _ in range(rounds):
            crowd(client)
        gc.collect()
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, os.path.join("*", "devfw", "*"))])
        return sum(trace.size for trace in own.traces)

    crowd(client)
    tracemalloc.start()
    try:
        before, after = held_after(2), held_after(4)
    finally:
        tracemalloc.stop()
    assert after - before < 128 * 300  # An answer that stayed would hold five times as much.


def test_the_command_serves_a_file_on_loopback_without_torch(file, alone):
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", file, "--port", "0", "--device", "reference"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"DEVFW_API_KEY": KEY}
    ) as process:
        try:
            with client_at(re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]) as client:
                assert chat(client, max_tokens=5).choices[0].message.content == alone.generate("Hi", max_new_tokens=5)
                assert raw(client, "/v1/models", Authorization="")[0] == 401
                taken = CliRunner().invoke(app, ["serve", str(file), "--port", str(client.base_url.port)])
                assert "cannot listen" in taken.stderr
            process.send_signal(signal.SIGTERM)
            assert process.communicate(timeout=60)[1] == ""
        finally:
            process.kill()
