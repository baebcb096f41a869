"""Backbones, and what else several families share."""
