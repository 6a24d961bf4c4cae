"""A backend as a device of PyTorch: `model.to("vulkan")`.

Tensors are torch's own, over a `storage` that holds a value. An op's kernel is a `recorder`, which adds a `fragment` of
calls to the `tape`. The `queue` runs the tape when a value is read, through the `replay` that has its structure.
"""
