"""Entities to JSON and back."""
