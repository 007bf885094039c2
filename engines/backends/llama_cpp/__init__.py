"""The llama-cpp engine: GGUF files, through the low-level API of llama-cpp-python."""
