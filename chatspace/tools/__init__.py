"""The owner's tools, and the loop that runs the calls that a model makes of them."""
