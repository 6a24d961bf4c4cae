"""The child process in which `devfw doctor` asks one backend for its findings, which it prints last."""

import json
import sys

from devfw.backends import registry

if __name__ == "__main__":
    backend = registry.backend(sys.argv[1])
    found = backend.call("diagnose") if backend.has("diagnose") else ()
    print("\n" + json.dumps([[title, dict(remedies)] for title, remedies in found]))
