"""Predictions as pictures, videos and a window."""
