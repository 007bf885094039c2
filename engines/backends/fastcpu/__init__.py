"""Our own CPU engine: a table of operations, written in Python and compiled by Numba."""
