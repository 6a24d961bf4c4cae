"""devfw's own program file. `schema/program.fbs` describes it."""

from devfw.program.dfw.layout import IDENTIFIER, LANGUAGE_MARK, VERSION
from devfw.program.dfw.reader import read
from devfw.program.dfw.writer import Keep, write, write_one_by_one

__all__ = ["IDENTIFIER", "LANGUAGE_MARK", "VERSION", "Keep", "read", "write", "write_one_by_one"]
