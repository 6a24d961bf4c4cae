"""Running a module in a process of its own, where a driver may crash or hang."""

import os
import subprocess
import sys
from collections.abc import Mapping

PATIENCE_SECONDS = 180


def in_child(
    *arguments: str, variables: Mapping[str, str] | None = None, seconds: float = PATIENCE_SECONDS
) -> tuple[int | None, str, str]:
    """The exit status, None after a time-out, with what the child printed and why it failed if it did."""
    command, environment = [sys.executable, "-P", "-X", "utf8", "-m", *arguments], {**os.environ, **(variables or {})}
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, encoding="utf-8", errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        printed = error.stdout or ""  # Bytes, except on Windows.
        text = printed.decode(errors="replace") if isinstance(printed, bytes) else printed
        return None, text, f"it gave no answer in {seconds} s"
    last_words = child.stderr.strip().splitlines()[-1:]
    return child.returncode, child.stdout, ": ".join([f"its process ended with status {child.returncode}", *last_words])
