"""Functions that support the entities."""
