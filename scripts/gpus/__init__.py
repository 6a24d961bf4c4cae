"""Other people's GPUs, on a machine that has none: their compilers, and a second software driver."""
