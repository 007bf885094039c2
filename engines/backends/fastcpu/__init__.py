"""Our own CPU engine: a forward pass for Llama-shaped models, written in Python and compiled by Numba."""
