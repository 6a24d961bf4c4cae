"""The generators of kernels, one module for each family of ops."""
