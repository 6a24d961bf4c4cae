"""Running the checks."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from devfw.backends import config
from devfw.errors import ConfigError, Error, Unsupported
from devfw.runtime.placement import Placement
from devfw.runtime.plan import Plan
from devfw.support.wording import cause, suggestion
from devfw.target import Target
from devfw.testing.cases import CASES, Case
from devfw.testing.contract import CHECKS
from devfw.testing.subject import Failure, Subject, expect_outputs

NOTHING_RAN = 3  # The exit status when no check passed and none failed.


@dataclass(frozen=True)
class Result:
    """A backend may decline any op. `detail` says what failed, or what was declined and why."""

    name: str
    outcome: Literal["passed", "declined", "failed"]
    detail: str = ""


def names(pattern: str = "*") -> list[str]:
    """The checks whose names match a shell pattern. A bare word matches anywhere in a name."""
    return fnmatch.filter([*CHECKS, *CASES], pattern if set(pattern) & set("*?[") else f"*{pattern}*")


def check(device: Any, name: str, options: Mapping[str, Any] | None = None) -> Result:
    """Run one check on a device or a Target. `options` are the backend's own, laid over those of the config."""
    if name not in CHECKS and name not in CASES:
        raise ConfigError(f"there is no check {name!r}. {suggestion(name, names(name.partition('-')[0]))}")
    target = Target.from_device(device)
    subject = Subject(target, {**config.current().backends.get(target.kind, {}), **(options or {})})
    try:
        if name in CASES:
            return Result(name, "passed", _run_case(subject, CASES[name]))
        CHECKS[name](subject)
    except Unsupported as error:
        return Result(name, "declined", str(error))
    except (Failure, Error) as error:
        is_optional = isinstance(error, Failure) and name in CASES and CASES[name].optional
        return Result(name, "declined" if is_optional else "failed", str(error))
    except Exception as error:  # What a plugin returns can break the checks themselves.
        return Result(name, "failed", cause(error))
    return Result(name, "passed")


def run(device: Any, pattern: str = "*", options: Mapping[str, Any] | None = None) -> Iterator[Result]:
    """Run the checks that match `pattern`, one at a time."""
    return (check(device, name, options) for name in names(pattern))


def _run_case(subject: Subject, case: Case) -> str:
    """Give the backend the nodes that it takes, and the reference the rest. Returns the reasons for the rest."""
    graph, inputs = case.make()
    plan = Plan(graph, [], Placement(subject.site, "", "native", False, {}, fallback_order=("reference",)))
    try:
        reasons = "; ".join(dict.fromkeys(fallback.reason for fallback in plan.fallbacks))
        if all(step.handle.site is not subject.site for step in plan.steps):
            raise Unsupported(reasons)
        trials = [inputs, case.make(1)[1]]
        try:
            results = [plan.run([array.copy() for array in trial], {}, False, None) for trial in trials]
        except Unsupported as error:
            raise Failure(f"execute may not decline what init accepted: {error}") from error
    finally:
        plan.destroy()
    for trial, outputs in zip(trials, results, strict=True):
        expect_outputs(graph, trial, outputs, exact=case.exact, floor=case.floor)
    return reasons
