"""Which images are learned, and which may score a model."""
