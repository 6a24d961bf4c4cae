"""Reading a Program from a file."""
