"""Finding the integers in a quantized model, which reaches a backend as float arithmetic on casts of bytes."""
