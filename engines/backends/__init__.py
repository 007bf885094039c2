"""One file or folder for each library or server that runs a model."""
