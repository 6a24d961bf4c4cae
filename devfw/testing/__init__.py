"""The conformance suite for backends. From a shell: `python -m devfw.testing DEVICE`."""

from devfw.testing.suite import Result, check, names, run

__all__ = ["Result", "check", "names", "run"]
