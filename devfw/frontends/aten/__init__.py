"""The lowerings of ATen ops."""
