"""OpenCV's bilinear resizing of bytes, as a graph.

ONNX's Resize is a grey level off in many pixels, which is enough to move an INT8 model's answers. So this takes
OpenCV's steps: weights of 11 bits, and the same roundings.
"""

from collections.abc import Sequence

import numpy as np

from otx.exporting.end_to_end.builder import Value
from otx.runtime.pipeline import LARGEST_UNREDUCED, REDUCTIONS

_WEIGHT_STEPS = 2048.0


def antialias(image: Value, size: Sequence[int]) -> Value:
    """An image with its blocks averaged, as `Pipeline.view` does it for an input of this size."""

    def fitting(pixels: Value) -> Value:
        return pixels.op.ReduceMin(pixels.op.Shape(pixels).take([0, 1]) // list(size), keepdims=0)

    def average(pixels: Value) -> Value:
        op = pixels.op
        times = op.Where(fitting(pixels) >= max(REDUCTIONS), [max(REDUCTIONS)], [min(REDUCTIONS)])
        blocks = op.Shape(pixels).take([0, 1]) // times
        bands = op.Reshape(op.Slice(pixels, [0, 0], blocks * times), op.Concat(blocks.take([0]), times, [-1], axis=0))
        if op.for_onnx_runtime:  # which sums bytes without a copy in floats
            down = op.MatMulInteger(op.Expand(np.uint8(1), op.Concat([1], times, axis=0)), bands).to(np.float32)
        else:
            down = op.ReduceSum(bands.to(np.float32), [1])
        # Both runtimes are slow to sum across interleaved colours, and quick to multiply.
        each_colour = op.Slice(np.tile(np.eye(3), (max(REDUCTIONS), 1)), [0], times * 3)
        sums = op.MatMul(op.Reshape(down, op.Concat([-1], times * 3, axis=0)), each_colour)
        means = op.Round(sums / (times * times).to(np.float32)).to(np.uint8)
        return op.Reshape(means, op.Concat(blocks, [3], axis=0))

    is_large = image.op.ReduceProd(image.op.Shape(image).take([0, 1]), keepdims=0) > LARGEST_UNREDUCED
    return image.op.choose(
        is_large & (fitting(image) >= min(REDUCTIONS)), image, average, ["view_height", "view_width", 3]
    )


def resize(image: Value, size: Sequence[int], filled: Value | None = None, padding: int = 0) -> Value:
    """From uint8 of H x W x 3 to a network's input: float32 of 1 x 3 x height x width.

    Args:
        image: The pixels.
        size: The height and width of the result.
        filled: The height and width that the image takes in its top left corner. Default: all of it.
        padding: The value of the rest.
    """
    op, (height, width) = image.op, size
    sides, target = op.Shape(image), op.constant(list(size)) if filled is None else filled
    above, below, down = _find_neighbours(sides.take([0]), target.take([0]), height)
    left, right, across = _find_neighbours(sides.take([1]), target.take([1]), width)
    # ONNX Runtime is slow at picking single values and quick at transposing, and OpenVINO is the reverse.
    # So the work is laid out as width x 3 x height for the one, and as height x 3 x width for the other.
    transposed = op.for_onnx_runtime
    each_row, each_column = ((height,), (width, 1, 1)) if transposed else ((height, 1, 1), (width,))
    down, across = down.reshape(*each_row), across.reshape(*each_column)

    def share(rows: Value, weight: Value) -> Value:
        """What these rows add to each pixel, in quarters of a grey level."""
        lines = op.Flatten(image, axis=1).take(rows)
        if transposed:
            columns = op.Transpose(lines).reshape(-1, 3, height)
            picked = [columns.take(own) for own in (left, right)]
        else:
            places = [(own * 3 + np.arange(3)[:, None]).reshape(3 * width) for own in (left, right)]
            picked = [lines.take(own, axis=1).reshape(height, 3, width) for own in places]
        first, second = (own.to(np.float32) for own in picked)
        mixed = op.Floor(first * ((1.0 - across) * 128.0) + second * (across * 128.0))
        # The weight in two parts, since the whole product has 26 bits and a float32 holds 24.
        coarse = op.Floor(weight * 64.0) * (1 / 64)
        return op.Floor(mixed * (coarse * (1 / 32)) + op.Floor(mixed * ((weight - coarse) * 64.0)) * (1 / 2048))

    pixels = op.Floor((share(above, 1.0 - down) + share(below, down) + 2.0) * 0.25)
    if filled is not None:
        in_rows = (op.constant(np.arange(height)) < filled.take([0])).to(np.float32).reshape(*each_row)
        in_columns = (op.constant(np.arange(width)) < filled.take([1])).to(np.float32).reshape(*each_column)
        pixels = (pixels - float(padding)) * in_rows * in_columns + float(padding)
    return op.Transpose(pixels, perm=[1, 2, 0] if transposed else [1, 0, 2]).reshape(1, 3, height, width)


def _find_neighbours(source: Value, target: Value, count: int) -> tuple[Value, Value, Value]:
    """For each of `count` positions along a side: the two pixels that it lies between, and the second's weight."""
    op = source.op
    # In integers, so that a device which computes in half precision still reads the right pixels.
    numerator, denominator = source * (2 * np.arange(count) + 1) + target, target * 2
    second = numerator // denominator
    fraction = (numerator - second * denominator).to(np.float32) / denominator.to(np.float32)
    start = (second - 1).to(np.float32)
    fraction = (start + fraction) - start  # OpenCV holds the position as a float32, which rounds its fraction
    weight = op.Round(fraction.clip(0.0, 1.0) * _WEIGHT_STEPS) * (1 / _WEIGHT_STEPS)
    return (second - 1).clip(0, source - 1), second.clip(0, source - 1), weight
