"""`devfw devices`."""

import contextlib
import json
import sys
from typing import Annotated, Any

import typer

from devfw.backends import config, registry, selection
from devfw.backends.choice import choose
from devfw.errors import Error
from devfw.support.wording import printable


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every attribute of each device.")] = False,
) -> None:
    """List the devices here, best first, and the backends that have none."""
    with contextlib.redirect_stdout(sys.stderr):  # A plugin may print as it loads.
        report = _report()
    print(json.dumps(report, indent=2) if as_json else printable("\n".join(_lines(report))))
    if report["error"]:  # After the list, which is what the user needs to mend the setting.
        raise Error(report["error"])


def _report() -> dict[str, Any]:
    statuses = registry.survey()
    targets = selection.ranked(target for status in statuses for target in status.targets)
    report: dict[str, Any] = {
        "devices": [json.loads(target.to_json()) for target in targets],
        "backends": [
            {"name": status.name, "package": status.origin, "state": status.state, "reason": status.reason}
            for status in statuses
        ],
        **dict.fromkeys(("config", "default", "chosen_by", "error")),
    }
    try:
        settings = config.current()
        report["config"] = settings.path and str(settings.path)
        choice = choose(None, settings)
        report.update(default=str(choice.target.device), chosen_by=choice.chosen_by)
    except Error as error:
        report["error"] = str(error)
    return report


def _lines(report: dict[str, Any]) -> list[str]:
    width = max((len(entry["device"]) for entry in report["devices"]), default=0)
    lines = []
    for entry in report["devices"]:
        mark = "*" if entry["device"] == report["default"] else " "
        kind, name = (entry["attrs"].get(key) or "" for key in ("device_type", "name"))
        lines.append(f"{mark} {entry['device']:<{width}}  {kind!s:<10}  {name}".rstrip())
    if report["default"]:
        lines += ["", f"* the default, chosen by {report['chosen_by']}"]
    absent = [entry for entry in report["backends"] if entry["reason"]]
    return lines + ["{name} ({package}) is {state}: {reason}".format(**entry) for entry in absent]
