"""Decoding images and running models on them. Nothing here imports torch."""
