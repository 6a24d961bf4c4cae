"""Chat templates. They come with a model from anywhere, so they run in jinja's sandbox, and may not run for long."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.exceptions import SecurityError

# Real templates loop over the messages within a loop over the messages, at worst.
_MOST_STEPS = 2_000_000
_LONGEST_VALUE = 1 << 26
_BUDGET = "devfw budget"  # No template can spell this name.


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        next(parser.stream)
        return list(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _spend(context: Any) -> None:
    if next(context[_BUDGET], None) is None:
        raise SecurityError("the template takes too many steps")


@jinja2.pass_context
def _counted(context: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(context)
        yield item


def _bounded(value: Any) -> Any:
    is_long = isinstance(value, Sized) and len(value) > _LONGEST_VALUE
    if is_long or (isinstance(value, int) and value.bit_length() > 4096):
        raise SecurityError("the template makes too large a value")
    return value


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for many, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(many, Sized) and isinstance(times, int):
                _bounded(range(min(len(many) * times, _LONGEST_VALUE + 1)))
        if operator == "**" and abs(right) > 64:
            raise SecurityError("the template makes too large a value")
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _spend(context)
        return super().call(context, function, *args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja's own filter escapes for HTML."""
    known = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)


@functools.lru_cache(maxsize=4)
def _compiled(template: str) -> jinja2.Template:
    """With the settings and the names that transformers gives templates."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation])
    environment.filters |= {"tojson": _as_json, "counted": _counted, "bounded": _bounded}
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.datetime.now().strftime(form),
    }
    tree = environment.parse(template)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(assignment.node, "bounded", [], [], None, None, lineno=assignment.lineno)
    return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]


def render(template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]) -> str:
    """The text of a conversation, up to where the assistant goes on. The template sees only plain copies."""
    plain = json.loads(json.dumps([{key: x for key, x in dict(each).items() if x is not None} for each in messages]))
    values = {"messages": plain, "add_generation_prompt": True, "tools": None, "documents": None}
    pieces, length = [], 0
    for piece in _compiled(template).generate({**special_tokens, **values, _BUDGET: iter(range(_MOST_STEPS))}):
        pieces.append(piece)
        _bounded(range(length := length + len(piece)))
    return "".join(pieces)
