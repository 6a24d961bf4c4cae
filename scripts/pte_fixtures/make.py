"""Make the .pte test fixtures with ExecuTorch's own exporter.

    pip install torch==2.13.0 && pip install --no-deps executorch==1.4.1
    pip install flatbuffers numpy packaging pandas pyyaml ruamel.yaml tabulate torchao==0.18.0
    python scripts/pte_fixtures/make.py [NAME ...]

NAME.npz holds in0... and out0... from eager PyTorch. Later calls (another method, another batch size, the next step of
a model with state) have the prefixes call1_, call2_...; index.json lists them in the order in which they must run.
"""

import json
import logging
import sys
import traceback
import warnings
from pathlib import Path

import format_cases
import operator_cases
import program_cases
import quantized_cases
import rewritten_cases
from exporter import export_case

FOLDER = Path(__file__).resolve().parents[2] / "tests" / "pte" / "fixtures"


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    path = FOLDER / "index.json"
    index = {entry["name"]: entry for entry in json.loads(path.read_text())} if names else {}
    failed = False
    for module in (format_cases, operator_cases, program_cases, quantized_cases, rewritten_cases):
        for case in module.cases():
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
