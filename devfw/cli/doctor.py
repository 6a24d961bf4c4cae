"""`devfw doctor`. Only child processes open drivers, so one that crashes or hangs is a finding like any other."""

from __future__ import annotations

import contextlib
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import devfw
from devfw import cache
from devfw.backends import registry
from devfw.cli.child import in_child
from devfw.cli.report import gather
from devfw.support import progress
from devfw.support.atomic import replacing
from devfw.support.parallel import parallel_map
from devfw.support.wording import printable
from devfw.target import Target

_SELF_TEST = "graph-*-float32"  # A convolutional block, a gated one and a transformer layer.


def doctor(
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also test and time each GPU, and write a report with no personal details."),
    ] = None,
) -> None:
    """Find out why a GPU is missing or wrong, and what to do. The exit status is 1 if something is broken."""
    with replacing(report) if report else contextlib.nullcontext() as file:  # First, as the trials take minutes.
        backends, targets, is_sound = _examine()
        if file:
            _say("\nTesting and timing for the report, which takes up to three minutes for each GPU.")
            evidence = gather(backends, targets)
            file.write(json.dumps(evidence, indent=1).encode() + b"\n")
            failed = sum(entry["conformance"]["failed"] for entry in evidence["devices"] if "conformance" in entry)
            _say(f"The report is in {report}. Checks that failed: {failed}.")
            is_sound = is_sound and not failed
    if not is_sound:
        raise typer.Exit(1)


def _examine() -> tuple[list[dict[str, str]], list[Target], bool]:
    _say(f"devfw {devfw.__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    _say(f"cache: {cache.directory()}")
    report = _survey()
    targets = [Target(entry["device"], entry["attrs"]) for entry in report["devices"]]
    is_sound = [_show_backends(report["backends"]), _show_choice(report), _show_self_tests(targets)]
    _show_findings([entry["name"] for entry in report["backends"] if entry["state"] in ("available", "unavailable")])
    return report["backends"], targets, all(is_sound)


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)), flush=True)


def _listing(plugins: list[str] | None = None) -> dict[str, Any] | str:
    """The output of `devfw devices --json`, or why there was none."""
    variables = None if plugins is None else {"DEVFW_PLUGINS": ",".join(plugins) or "-"}
    _, output, failure = in_child("devfw", "devices", "--json", variables=variables)
    try:
        return dict(json.loads(output))
    except ValueError:
        return failure


def _survey() -> dict[str, Any]:
    with progress.task("Looking for devices"):
        if isinstance(report := _listing(), dict):
            return report
        enabled = [name for name in registry.names() if registry.is_enabled(name)]
        crashes = {name: alone for name in enabled if isinstance(alone := _listing([name]), str)}
        report = _listing([name for name in enabled if name not in crashes])
    if isinstance(report, str):
        raise devfw.DeviceError(f"the devices cannot be listed: {report}")
    for entry in report["backends"]:
        if entry["name"] in crashes:
            entry.update(state="broken", reason=f"it crashed while looking for devices: {crashes[entry['name']]}")
    return report


def _show_backends(backends: list[dict[str, str]]) -> bool:
    _say("\nBackends")
    for entry in backends:
        _say(f"  {entry['name']} ({entry['package']}): {entry['state']}{entry['reason'] and ': ' + entry['reason']}")
        if entry["state"] == "broken":
            _say(f"    Upgrade or reinstall {entry['package']} with pip, or leave it out of DEVFW_PLUGINS.")
    return all(entry["state"] != "broken" for entry in backends)


def _show_choice(report: Mapping[str, Any]) -> bool:
    _say("\nChoice of device")
    if report["error"]:
        _say(f"  error: {report['error']}")
        return False
    _say(f"  config file: {report['config'] or 'none'}", f"  {report['default']}, chosen by {report['chosen_by']}")
    return True


def _show_self_tests(targets: list[Target]) -> bool:
    from devfw.testing.suite import NOTHING_RAN  # Only this command needs the suite, which is slow to import.

    _say("\nSelf-test")
    failed = False
    for target in targets:
        with progress.task(f"Testing {target.device}"):
            status, output, failure = in_child("devfw.testing", str(target.device), "-k", _SELF_TEST)
        failures = [line for line in output.splitlines() if line.startswith("FAILED")]
        if status == 0:
            _say(f"  {target}: passed")
        elif status == NOTHING_RAN:
            _say(f"  {target}: not tested, as it declines the test's graphs")
        else:
            failed = True
            _say(f"  {target}: failed", *(f"    {line}" for line in failures or [failure]))
            _say(f"    Update its driver or plugin. `python -m devfw.testing {target.device}` runs every check.")
    return not failed


def _show_findings(backends: list[str]) -> None:
    answers = parallel_map(lambda name: in_child("devfw.cli.findings", name), backends)
    for name, (status, output, failure) in zip(backends, answers, strict=True):
        unable: list[Any] = [(f"The backend {name} failed in diagnose: {failure}", {})]
        for title, remedies in json.loads(output.splitlines()[-1]) if status == 0 else unable:
            _say(f"\n{title}", *(f"  {system}: {remedy}" for system, remedy in remedies.items()))
