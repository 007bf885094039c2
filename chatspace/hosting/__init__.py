"""Running on a Hugging Face Space."""
