"""devfw's own program file. `schema/program.fbs` describes it."""

from devfw.frontends.dfw.layout import IDENTIFIER, VERSION
from devfw.frontends.dfw.reader import read
from devfw.frontends.dfw.writer import write

__all__ = ["IDENTIFIER", "VERSION", "read", "write"]
