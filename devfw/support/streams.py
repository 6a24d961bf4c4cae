"""Standard output, for devfw's own commands."""

import io
import os
import sys


def prepare_output() -> None:
    """Let any text be printed, even where the encoding lacks some of its letters.

    Windows gives a file or a pipe a legacy code page, which would garble a model's text. They get UTF-8, as its console
    does, unless the user chose an encoding.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_legacy = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding="utf-8" if is_legacy else None, errors="backslashreplace")
