"""PyTorch's own op samples, run through devfw. `python -m scripts.opinfo --help` says how."""
