"""`devfw devices`."""

import json
from typing import Annotated, Any

import typer

from devfw import config, registry, selection
from devfw.errors import Error
from devfw.target import Target
from devfw.wording import printable


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every attribute of each device.")] = False,
) -> None:
    """List the devices here, best first, and the backends that have none."""
    statuses = registry.survey()
    targets = selection.ranked(target for status in statuses for target in status.targets)
    choice, problem = None, None
    try:
        choice = selection.choose(None, config.current())
    except Error as error:
        problem = error  # The list is what the user needs to mend it, so print that first.
    if as_json:
        print(json.dumps(_report(targets, statuses, choice), indent=2))
    else:
        print(printable("\n".join(_lines(targets, statuses, choice))))
    if problem:
        raise problem


def _report(targets: list[Target], statuses: list[registry.Status], choice: selection.Choice | None) -> dict[str, Any]:
    return {
        "devices": [json.loads(target.to_json()) for target in targets],
        "default": choice and str(choice.target.device),
        "chosen_by": choice and choice.chosen_by,
        "backends": [
            {"name": status.name, "package": status.origin, "state": status.state, "reason": status.reason}
            for status in statuses
        ],
    }


def _lines(targets: list[Target], statuses: list[registry.Status], choice: selection.Choice | None) -> list[str]:
    width = max((len(str(target.device)) for target in targets), default=0)
    lines = []
    for target in targets:
        mark = "*" if choice and choice.target.device == target.device else " "
        kind, name = target.attrs.get("device_type", ""), target.attrs.get("name", "")
        lines.append(f"{mark} {target.device!s:<{width}}  {kind!s:<10}  {name}".rstrip())
    if choice:
        lines += ["", f"* the default, chosen by {choice.chosen_by}"]
    lines += [
        f"{status.name} ({status.origin}) is {status.state}: {status.reason}" for status in statuses if status.reason
    ]
    return lines
