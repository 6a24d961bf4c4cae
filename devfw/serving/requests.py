"""What clients may ask. A parameter that is unknown, or that asks for what devfw cannot do, is refused by name."""

from __future__ import annotations

import sys
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from devfw.language.sampling import Sampling
from devfw.language.text import Ending

_MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS = 16, 256, 20
_MOST_KEYS = 1024

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Count = Annotated[int, Field(ge=0)]
_Logprobs = Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # A report of a million wrong items would hold up all.


class Refusal(Exception):
    """An error for the client, with its HTTP status, OpenAI's code for it, and the parameter at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def _only(*harmless: object) -> pydantic.AfterValidator:
    """For a parameter that devfw can honour at these values alone."""

    def check(value: object) -> object:
        if value not in harmless:
            raise ValueError("this server does not support that")
        return value

    return pydantic.AfterValidator(check)


def _few(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MOST_KEYS:
        raise ValueError(f"this server takes at most {_MOST_KEYS} keys in an object")
    return given


_Nothing = Annotated[Any, _only([], "", {})]
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class _Strict(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: x for key, x in _few(given).items() if x is not None} if isinstance(given, dict) else given


class _StreamOptions(_Strict, extra="ignore"):
    include_usage: bool = False


class Request(_Strict):
    """The last four are not OpenAI's, but common among other servers."""

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[_Biases, pydantic.BeforeValidator(_few)] = {}
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=_MOST_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[Any, _only(1)] = 1
    user: str = ""
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    ignore_eos: bool = False

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
        if not first["loc"]:
            raise Refusal(400, f"the body must be a JSON object. {first['msg']}", "invalid_json")
        param = str(first["loc"][0])[:100]
        if first["type"] == "extra_forbidden":
            raise Refusal(400, f"{param}: this server does not know that parameter", "unknown_parameter", param)
        place = ".".join(str(part)[:100] for part in first["loc"] if isinstance(part, int) or part.isidentifier())
        code = "unsupported_value" if first["type"] == "value_error" else "invalid_value"
        raise Refusal(400, f"{place}: {first['msg'].removeprefix('Value error, ')}", code, param)

    def sampling(self, most_tokens: int | None) -> Sampling:
        return Sampling(
            sys.maxsize if most_tokens is None else most_tokens,
            self.temperature if self.top_p else 0,
            max(self.top_k, 0),
            self.top_p or None,
            None if self.seed is None else self.seed % 2**64,
            self.min_p,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            {int(token): bias for token, bias in self.logit_bias.items()},
        )

    def ending(self) -> Ending:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return Ending(tuple(filter(None, strings)), keeps_end_tokens=not self.ignore_eos)


class TextRequest(Request):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: _Count = 16
    logprobs: _Logprobs | None = None
    echo: bool = False
    best_of: Annotated[Any, _only(1)] = 1
    suffix: _Nothing = ""

    def only_prompt(self) -> Any:
        """A text, or token ids."""
        if self.echo and self.logprobs is not None:
            raise Refusal(400, "echo: this server has no log-probabilities of a prompt", "unsupported_value", "echo")
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return self.prompt
        if len(self.prompt) > 1:
            raise Refusal(400, "prompt: send each prompt in a request of its own", "unsupported_value", "prompt")
        return self.prompt[0]


class _Message(_Strict, extra="ignore"):
    """Clients send back the messages that they got, with whatever fields their library adds."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    tool_calls: _Nothing = None
    function_call: _Nothing = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("this server takes only parts of the type text")
        return "\n".join(map(str, texts))


class ChatRequest(Request):
    messages: Annotated[_List[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Logprobs = 0
    tools: _Nothing = None
    functions: _Nothing = None
    tool_choice: Annotated[Any, _only("none", "auto")] = "none"
    response_format: Annotated[Any, _only({"type": "text"})] = None
    modalities: Annotated[Any, _only(["text"])] = None
    store: Annotated[Any, _only(False)] = False
    # These change no answer.
    parallel_tool_calls: bool = True
    metadata: dict[str, Any] = {}
    service_tier: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    def conversation(self) -> list[dict[str, Any]]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs: it needs logprobs to be true", "invalid_value", "top_logprobs")
        messages = [each.model_dump(include={"role", "content", "name"}, exclude_none=True) for each in self.messages]
        return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
