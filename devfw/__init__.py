"""Run PyTorch and ExecuTorch models on any GPU, or on the CPU."""
