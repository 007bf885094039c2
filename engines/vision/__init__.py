"""Pictures through a model's own processor and vision tower in transformers, for any back end."""
