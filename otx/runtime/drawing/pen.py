"""Dots, lines and tinted regions on a scaled picture."""

from typing import NamedTuple

import cv2
import numpy as np

from otx.runtime.items import Array

Colour = tuple[int, int, int]

_OPACITY = 0.45


class Pen(NamedTuple):
    pixels: Array
    zoom: Array  # from the image to the picture, along x and y
    colour: Colour
    stroke: int

    def locate(self, points: Array) -> Array:
        """The picture's pixels for N x 2 points of the image."""
        return np.rint(points * self.zoom).clip(None, np.subtract(self.pixels.shape[1::-1], 1)).astype(np.int32)

    def dot(self, point: Array, is_solid: bool) -> None:
        centre = self.locate(point).tolist()
        cv2.circle(self.pixels, centre, self.stroke + 2, self.colour, cv2.FILLED if is_solid else 1, cv2.LINE_AA)

    def trace(self, points: Array) -> None:
        cv2.polylines(self.pixels, [self.locate(points)], True, self.colour, self.stroke, cv2.LINE_AA)

    def fill(self, inside: Array, left: int = 0, top: int = 0) -> None:
        """Tint and outline the true pixels of a mask that lies at (left, top) in the picture."""
        window = self.pixels[top : top + inside.shape[0], left : left + inside.shape[1]]
        tint = np.column_stack([np.eye(3) * (1 - _OPACITY), np.multiply(self.colour, _OPACITY)])
        tinted: Array = cv2.transform(window, tint)
        borders, _ = cv2.findContours(inside.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(tinted, borders, -1, self.colour, self.stroke)
        np.copyto(window, tinted, where=inside[..., None])
