"""Shapes, in fractions of the image from its top left corner."""
