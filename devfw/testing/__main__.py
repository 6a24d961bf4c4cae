"""`python -m devfw.testing DEVICE`."""

import argparse
import sys
from collections import Counter

from devfw import Error, Target, testing
from devfw.support.streams import prepare_output
from devfw.support.wording import printable
from devfw.testing.suite import NOTHING_RAN


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devfw.testing", description="Hold a backend to devfw's contract.")
    parser.add_argument("device", help="such as mine:0")
    parser.add_argument("-k", dest="pattern", default="*", help="only the checks whose names match, such as 'conv-*'")
    parser.add_argument("-v", dest="verbose", action="store_true", help="print every check, not only the failures")
    arguments = parser.parse_args()
    prepare_output()
    counts: Counter[str] = Counter()
    try:
        target = Target.from_device(arguments.device)
        for name in testing.names(arguments.pattern):
            if arguments.verbose:
                print(name, end=": ", flush=True)  # First, so that a crash shows where it was.
            result = testing.check(target, name)
            counts[result.outcome] += 1
            if arguments.verbose:
                print(printable(f"{result.outcome}  {result.detail}".rstrip()))
            elif result.outcome == "failed":
                print(printable(f"FAILED {name}: {result.detail}"), flush=True)
    except Error as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 2
    print(printable(f"{target}: {counts['passed']} passed, {counts['declined']} declined, {counts['failed']} failed"))
    return 1 if counts["failed"] else 0 if counts["passed"] else NOTHING_RAN


if __name__ == "__main__":
    sys.exit(main())
