"""ExecuTorch's .pte files: `reader` lifts one into a Program, and `ops` lowers the calls that ATen lacks."""
