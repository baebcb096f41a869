"""An upload as a dataset item, and the item's predictions as JSON for the page."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
from guards import MOST_PIXELS, Refused

from otx.api.entities.annotation import NullAnnotationSceneEntity
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.image import Image
from otx.api.entities.result_media import ResultMediaEntity
from otx.api.utils.image_files import UnreadableImage
from otx.api.utils.shape_factory import ShapeFactory

_LONGEST_SIDE = 1024
_MOST_MAPS = 12


def uploaded_item(content: bytes) -> DatasetItemEntity:
    """otx decodes it, so that it is turned and scaled as the training images were."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "upload")).write_bytes(content)
        try:
            image = Image(file_path=path)
            if image.width * image.height > MOST_PIXELS:
                raise Refused(f"The image has more than {MOST_PIXELS / 1e6:g} megapixels. Scale it down.", 413)
            return DatasetItemEntity(Image(data=image.read()), NullAnnotationSceneEntity())
        except UnreadableImage as error:
            raise Refused(f"The upload cannot be read as an image: {error.cause}. Choose another file.", 415) from error


def answer(item: DatasetItemEntity) -> dict[str, Any]:
    """Outlines are in fractions of the image. A label of the whole image has none."""
    predictions = []
    for annotation in item.get_annotations(include_empty=True):
        points = [] if annotation.shape == item.roi.shape else ShapeFactory.shape_as_polygon(annotation.shape).points
        outline = [(round(point.x, 5), round(point.y, 5)) for point in points]
        for label in annotation.get_labels(include_empty=True):
            predictions.append({"label": label.name, "score": label.probability, "outline": outline})
    predictions.sort(key=lambda prediction: -prediction["score"])
    maps = [entry.data for entry in item.get_metadata() if isinstance(entry.data, ResultMediaEntity)]
    picture = PIL.Image.fromarray(item.numpy)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return {
        "image": _as_url(picture),
        "predictions": predictions,
        "saliency": [
            {"name": each.name, "image": _as_url(_overlaid(picture, each.numpy))} for each in maps[:_MOST_MAPS]
        ],
    }


def _overlaid(picture: PIL.Image.Image, saliency: np.ndarray) -> PIL.Image.Image:
    heat = cv2.applyColorMap(cv2.resize(saliency, picture.size), cv2.COLORMAP_TURBO)[..., ::-1]
    return PIL.Image.blend(picture, PIL.Image.fromarray(heat), 0.5)


def _as_url(picture: PIL.Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
