"""Saliency maps as pictures."""

from collections.abc import Iterator

import cv2
import numpy as np

from otx.api.errors import InputError, choices_hint
from otx.runtime.items import Array, Prediction

CLASS_WISE, ACTIVATION_MAP, EIGEN_CAM = METHODS = ("ClassWiseSaliencyMap", "ActivationMap", "EigenCAM")


def parse_method(text: str) -> str:
    """One of METHODS, from its name in any letter case. No name means the class-wise map."""
    for method in METHODS:
        if text.casefold() in (method.casefold(), ""):
            return method
    raise InputError(f"There is no explain algorithm '{text}'. {choices_hint(text, METHODS)}")


def chosen_maps(
    found: Prediction, label_count: int, predicted_only: bool, method: str = CLASS_WISE
) -> Iterator[tuple[int | None, Array]]:
    """Labels with their maps, from 0 to 255. The label of a class-agnostic map is None."""
    assert found.saliency is not None
    if method == CLASS_WISE and found.anomaly_score is not None:
        # Stretched to the whole range, a good image's map would look like a defect's.
        yield None, _normalize(found.saliency[0], min(found.anomaly_score, 1))
    elif method != CLASS_WISE or len(found.saliency) != label_count:
        yield None, _normalize(found.saliency[0])
    else:
        predicted = set(found.annotations.labels.tolist())
        if found.index_map is not None:
            predicted |= {int(index) - 1 for index in np.unique(found.index_map) if index > 0}
        for label in sorted(predicted) if predicted_only else range(label_count):
            yield label, _normalize(found.saliency[label])


def coloured(saliency: Array, height: int, width: int) -> Array:
    """An RGB heat map of the image's size."""
    enlarged = cv2.resize(saliency, (width, height), interpolation=cv2.INTER_LINEAR)
    return cv2.cvtColor(cv2.applyColorMap(enlarged, cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)


def _normalize(values: Array, peak: float = 1) -> Array:
    return np.round((values - values.min()) / max(float(np.ptp(values)), 1e-12) * 255 * peak).astype(np.uint8)
