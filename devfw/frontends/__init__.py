"""The ways into a Program, and the lowering from a Program to static graphs."""
