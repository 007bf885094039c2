"""The operations that a model is made of, as functions that Numba compiles."""
