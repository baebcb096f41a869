"""From an uploaded file to its answer in JSON."""

import base64
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fastapi import HTTPException

from otx.runtime.items import Array, Item
from otx.runtime.media.images import encode_picture, mask_pixels
from otx.runtime.model import Model
from otx.runtime.prompts import parse_prompts
from otx.runtime.records import count_labels

MOST_MEGAPIXELS = 64  # a small PNG can unpack to far more, and several are decoded at once
_PICTURE_SIZE = (1280, 960)


@dataclass(frozen=True)
class Upload:
    content: bytes
    name: str  # only ever repeated in the answer
    threshold: float | None
    prompts: object
    wants_picture: bool


def answer_upload(model: Model, upload: Upload, is_busy: bool) -> str:
    """An item of predictions.json, or for a video all its `items`. Unless `is_busy`, the upload gets every core."""
    records = []
    for item in _read_items(model, upload.content):
        if item.width * item.height > MOST_MEGAPIXELS * 10**6:
            raise HTTPException(413, f"The image is above {MOST_MEGAPIXELS} megapixels. Scale it down.")
        item = replace(item, name=upload.name)
        if upload.prompts is not None:
            item = replace(item, prompts=parse_prompts(upload.prompts, item, model.pipeline.labels, "In `prompts`"))
        result = model.predict_item(item, upload.threshold, throughput=is_busy)
        record = {**result, "counts": count_labels(result, model.labels)}
        if result.mask is not None:
            record["mask"] = _encode_data_url(mask_pixels(result.mask, model.labels), "png")
        if upload.wants_picture:
            record["picture"] = _encode_data_url(result.plot(_PICTURE_SIZE), "jpeg")
        records.append(record)
    return json.dumps({"items": records} if model.pipeline.window else records[0])


def _read_items(model: Model, content: bytes) -> Iterator[Item]:
    reader = model.pipeline.input_reader()
    if not model.pipeline.window:
        yield reader.item_of(content)
        return
    with tempfile.TemporaryDirectory(prefix="otx-") as folder:
        (video := Path(folder, "upload.mp4")).write_bytes(content)  # FFmpeg goes by the content
        yield from reader.items(video)


def _encode_data_url(pixels: Array, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encode_picture(pixels, f'.{kind}')).decode()}"
