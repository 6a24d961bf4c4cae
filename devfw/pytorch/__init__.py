"""Everything that imports torch: export, the `torch.compile` backend, and the calls that only torch can run."""
