"""The dial for compiler work, `DEVFW_DEBUG`."""

import os
import sys

from devfw.errors import ConfigError
from devfw.support.wording import printable

RESULTS = 1  # The graph that each backend gets, and its kernels after fusion.
STEPS = 2  # Also the graph after lowering, and after each pass.


def show(level: int, title: str, subject: object) -> None:
    """Print `subject` on standard error, if the dial is at `level` or above."""
    dial = os.environ.get("DEVFW_DEBUG", "").strip() or "0"
    if not dial.isdecimal():
        raise ConfigError(f"DEVFW_DEBUG must be 0, 1 or 2, not {dial!r}")
    if int(dial) >= level:
        print(printable(f"== {title} ==\n{subject}"), file=sys.stderr)
