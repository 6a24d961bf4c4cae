"""What `devfw doctor --report` writes: all that helps with a GPU that the project lacks, and nothing personal."""

import contextlib
import getpass
import json
import platform
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import devfw
from devfw.cli.child import PATIENCE_SECONDS, in_child
from devfw.support import progress
from devfw.target import Target

SECONDS = {"timings": 40, "conformance": 120}  # After which a device starts no further trial.
_TRIED_TYPES = ("discrete", "integrated", "virtual", "software")
_IDENTIFYING = re.compile(r"uuid|luid|serial|bus|address|host|user|path", re.IGNORECASE)
_PATH = re.compile(r"""(?<![\w)\]])(?:[A-Za-z]:\\|\\\\|~?/(?=[\w.]))[^'"\n:;,]*""")


def anonymous(value: Any) -> Any:
    """Without the paths, and the names of the user and the machine, that a message or an attribute may hold."""
    if isinstance(value, Mapping):
        return {key: anonymous(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [anonymous(item) for item in value]
    if not isinstance(value, str):
        return value
    names = [platform.node()]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    value = _PATH.sub("<path>", value)
    for name in filter(None, names):
        value = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", value)
    return value


def _results(target: Target, section: str) -> dict[str, Any]:
    seconds, results = SECONDS[section], dict[str, Any]()
    with progress.task(f"Running the {section} of {target.device}"):
        arguments = ("devfw.cli.evidence", str(target.device), section, str(seconds))
        status, output, failure = in_child(*arguments, seconds=seconds + PATIENCE_SECONDS)
    for line in output.splitlines():
        with contextlib.suppress(TypeError, ValueError):  # Drivers print, too.
            results |= json.loads(line)
    return results if status == 0 else {**results, "the rest": f"failed: {failure}"}


def _device(target: Target) -> dict[str, Any]:
    attrs = {name: value for name, value in target.attrs.items() if not _IDENTIFYING.search(name)}
    entry: dict[str, Any] = {"device": str(target.device), "target": attrs}
    if attrs.get("device_type") in _TRIED_TYPES:
        entry["milliseconds"] = _results(target, "timings")
        outcomes = {name: str(outcome) for name, outcome in _results(target, "conformance").items()}
        entry["conformance"] = {
            **dict.fromkeys(("passed", "declined", "failed", "not run"), 0),
            **Counter(text.partition(":")[0] for text in outcomes.values()),
            "failures": {name: text for name, text in sorted(outcomes.items()) if text.startswith("failed")},
        }
    return entry


def gather(backends: Sequence[Mapping[str, str]], targets: Sequence[Target]) -> dict[str, Any]:
    return {
        "devfw": devfw.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "backends": anonymous(backends),
        "devices": [anonymous(_device(target)) for target in targets],
    }
