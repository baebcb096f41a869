"""The metadata that openvino-model-api reads from an export, and that tells any other program how to feed it."""

import re
from collections.abc import Iterable
from typing import Any

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.runtime.pipeline import Pipeline


def single_words(names: Iterable[str]) -> list[str]:
    """Model API splits its lists on white space, so a name's spaces become `_`, without two names becoming one."""
    names = list(names)
    taken = set(names)
    words = []
    for name in names:
        word = re.sub(r"\s", "_", name) or "_"
        while word != name and word in taken:
            word += "_"
        taken.add(word)
        words.append(word)
    return words


def model_info(pipeline: Pipeline, graph: str, schema: LabelSchemaEntity) -> dict[str, str]:
    info: dict[str, Any] = {
        "channel_order": "RGB",
        "value_range": [0, 255],
        "input_size": list(pipeline.input_size),
        "resize_type": "standard",
    }
    if pipeline.intensity is not None:
        low, high = pipeline.intensity
        info |= {
            "input_dtype": "f32",
            "intensity_mode": "window",
            "intensity_window_center": (low + high) / 2,
            "intensity_window_width": high - low,
            "scale_values": [1 / 255] * 3,  # the window gives 0 to 1
        }
    return {key: _text(key, value) for key, value in (info | pipeline.model_info(graph, schema)).items()}


def _text(key: str, value: Any) -> str:
    if not isinstance(value, list | tuple):
        return str(value)
    return " ".join(single_words(value) if key in ("labels", "label_ids") else map(str, value))
