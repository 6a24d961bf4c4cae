"""Make the .pte test fixtures with ExecuTorch's own exporter.

    pip install torch==2.13.0 && pip install --no-deps executorch==1.4.1
    pip install flatbuffers numpy packaging pandas pyyaml ruamel.yaml tabulate torchao==0.18.0
    python scripts/pte_fixtures/make.py [NAME ...]

Under an older release it makes the files of older_cases.py. Each needs an environment of its own, in which these
versions replace those above: 0.4.0 with torch 2.5.0 and no torchao, 0.6.0 with torch 2.7.0 and torchao 0.10.0, and
1.0.1 with torch 2.9.1 and torchao 0.14.0.

NAME.npz holds in0... and out0... from eager PyTorch. Later calls (another method, another batch size, the next step of
a model with state) have the prefixes call1_, call2_...; index.json lists them in the order in which they must run.
"""

import importlib
import json
import logging
import sys
import traceback
import warnings
from pathlib import Path

from exporter import RELEASE, export_case

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "pte" / "fixtures"
KINDS = ("control", "format", "operator", "program", "quantized", "rewritten") if RELEASE >= (1, 4) else ("older",)


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    path = FOLDER / "index.json"
    index = {entry["name"]: entry for entry in json.loads(path.read_text())}
    failed = False
    for kind in KINDS:
        for case in importlib.import_module(f"{kind}_cases").cases():
            if names and case.name not in names:
                continue
            try:
                index[case.name] = export_case(case, FOLDER)
                print("made", case.name, flush=True)
            except Exception:
                failed = True
                print("FAILED", case.name, traceback.format_exc(limit=-3), flush=True)
    lines = ",\n".join(json.dumps(index[name]) for name in sorted(index))
    path.write_text(f"[\n{lines}\n]\n")
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
