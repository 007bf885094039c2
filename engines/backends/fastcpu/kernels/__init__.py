"""The forward pass, as functions that Numba compiles."""
