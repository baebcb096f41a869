"""Drawn images, and a stand-in network that reads objects off their colours."""

from dataclasses import replace

import cv2
import numpy as np

from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.parameters import with_values
from otx.api.templates import installed_template
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import box_corners, corners_of, enclosing_rectangle
from otx.runtime.items import Annotations, Item
from otx.runtime.media.images import ArraySource
from otx.runtime.model_metadata import pipeline_class

LABELS = ["red one", "grün"]
TINY = {"model.backbone": "test_resnet", "model.pretrained": False, "model.head_width": 24, "model.head_depth": 1}


def schema_of(names=LABELS):
    return LabelSchemaEntity.from_labels(
        [LabelEntity(name, Domain.DETECTION, id=str(i)) for i, name in enumerate(names)]
    )


def planned(template_id, items, values=None, names=LABELS):
    template = installed_template(template_id)
    settings = with_values(template.default_settings(), values or {}, "the test")
    return settings, pipeline_class(template).from_dataset(settings, schema_of(names), items)


def scene(height, width, rectangles, labels=None, holes=False):
    """Rectangles of five numbers, each painted in the colour channel of its label."""
    labels = np.arange(len(rectangles)) % 2 if labels is None else np.array(labels)
    rectangles = np.array(rectangles, float).reshape(-1, 5)
    pixels, drawn = np.zeros((height, width, 3), np.uint8), []
    for rectangle, label in zip(rectangles, labels, strict=True):
        mask = masks.decode(masks.from_polygons([corners_of(rectangle)], height, width))
        if holes:
            mask &= ~masks.decode(masks.from_polygons([corners_of(rectangle * (1, 1, 0.4, 0.4, 1))], height, width))
        pixels[mask, label] = 255
        drawn.append(masks.encode(mask))
    boxes = np.array([masks.box(mask) for mask in drawn]).reshape(-1, 4)
    truth = Annotations(labels, boxes=boxes, corners=corners_of(rectangles), masks=drawn)
    return Item(ArraySource(pixels), "scene", width, height, truth)


def boxes_only(height, width, boxes, labels=None):
    labels = np.zeros(len(boxes), np.int64) if labels is None else np.array(labels)
    item = Item(ArraySource(np.zeros((1, 1, 3), np.uint8)), "boxes", width, height)
    return replace(item, truth=Annotations(labels, boxes=np.array(boxes, np.float32).reshape(-1, 4)))


def colour_reader(inputs, count=20):
    """A perfect graph for every object task: each patch of a label's colour is an object."""
    batch = len(inputs["image"])
    boxes, labels = np.zeros((batch, count, 5), np.float32), np.zeros((batch, count), np.int64)
    grids, rectangles = np.zeros((batch, count, 56, 56), np.float32), np.zeros((batch, count, 1, 1, 5), np.float32)
    for row, image in enumerate(inputs["image"]):
        place = 0
        for label in range(len(LABELS)):
            _, patches, stats, _ = cv2.connectedComponentsWithStats((image[label] > 127).astype(np.uint8))
            for number, (x, y, width, height, _) in enumerate(stats[1:], 1):
                boxes[row, place], labels[row, place] = (x, y, x + width, y + height, 0.9), label
                own = patches == number
                grids[row, place] = cv2.resize(own[y : y + height, x : x + width].astype(np.float32), (56, 56))
                points = np.argwhere(own)[:, None, ::-1] + box_corners(np.array([0, 0, 1, 1]))
                rectangles[row, place] = enclosing_rectangle(points.reshape(-1, 2))
                place += 1
    saliency = inputs["image"][:, : len(LABELS), 2::4, 2::4].astype(np.float32) / 255
    return {"boxes": boxes, "labels": labels, "masks": grids, "rectangles": rectangles, "saliency_map": saliency}


def scores_on(items, pipeline, graphs):
    found = pipeline.predict(items, graphs)
    return pipeline.evaluator().score(
        items, [pipeline.evaluator().condense(*pair) for pair in zip(items, found, strict=True)]
    )
