"""The transformers engine: any causal language model, on a CPU, CUDA or MPS."""
