"""Holders of a model's bytes."""
