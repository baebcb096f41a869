"""Boxes, rotated rectangles, masks, tiles and input sizes."""
