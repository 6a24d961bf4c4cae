"""devfw's own program file. `schema/program.fbs` describes it."""

from devfw.program.dfw.layout import IDENTIFIER, VERSION
from devfw.program.dfw.reader import read
from devfw.program.dfw.writer import write

__all__ = ["IDENTIFIER", "VERSION", "read", "write"]
