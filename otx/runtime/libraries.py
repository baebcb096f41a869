"""Libraries that are slow to import, or that a package may lack. Each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["ImageTk", "av", "onnx", "onnxruntime", "openvino", "opset13", "tkinter"]


class _LazyModule:
    """`importlib.util.LazyLoader` would put its stand-in into the host's `sys.modules`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import tkinter

    import av
    import onnx
    import onnxruntime
    import openvino
    from openvino import opset13
    from PIL import ImageTk
else:
    av, onnx, onnxruntime, openvino = map(_LazyModule, ["av", "onnx", "onnxruntime", "openvino"])
    opset13, tkinter, ImageTk = map(_LazyModule, ["openvino.opset13", "tkinter", "PIL.ImageTk"])
