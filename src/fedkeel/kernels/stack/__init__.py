"""Hand-written forward and backward passes for models that are one chain of known layers."""
