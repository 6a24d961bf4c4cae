"""ExecuTorch's .pte files. `reader` lifts one into a Program."""
