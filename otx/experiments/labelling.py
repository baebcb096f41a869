"""What `otx predict` writes for those who label more images: files for their tools, and which images to take."""

import heapq
import logging
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, choices_hint
from otx.data.checks.prelabels import UNCHECKED_FILE, list_unchecked
from otx.data.records import WHOLE_IMAGE_KINDS, annotation_kind
from otx.data.writers import labelling_tools
from otx.data.writers.datasets import image_file
from otx.data.writers.labelling_tools import WRITERS, Record, image_folder
from otx.runtime.files import atomic_write, write_bytes, write_csv
from otx.runtime.items import Array, Item, Prediction
from otx.runtime.pseudo_labels import PseudoLabeller, at_unit_length

logger = logging.getLogger(__name__)

RANKING_FILE = "to_label.csv"
_SHORTLIST = 2000  # of the most uncertain, among which variety counts too


def check_format(name: str, task: TaskType) -> str:
    """The format's name, in lower case."""
    if name.lower() not in WRITERS:
        raise InputError(f"There is no annotation format '{name}'. {choices_hint(name, WRITERS)}")
    if annotation_kind(task) in WHOLE_IMAGE_KINDS and name.lower() == "yolo":
        raise InputError("YOLO's files cannot hold labels for whole images. Choose coco or cvat.")
    return name.lower()


def write_prelabels(
    name: str, task: TaskType, records: Sequence[Record], labels: Sequence[str], path_of: Callable[[str], Path]
) -> None:
    """The files of a format, whose images are in place already."""
    if name == "yolo" and any("segmentation" in entry for record in records for entry in record["annotations"]):
        logger.warning("YOLO holds outlines only: holes are filled, and each part of a mask is an object of its own.")
    for file, content in WRITERS[name]({None: records}, labels).items():
        write_bytes(path_of(file), content)
    if name != "label_studio":  # which itself tells predictions from annotations
        listing = path_of(UNCHECKED_FILE)
        write_bytes(listing, list_unchecked(listing.parent, name, task))


def with_shapes(record: Record, labels: Sequence[str]) -> Record:
    """A semantic mask becomes a shape for each class in it. A video's frames get the names that CVAT gives them."""
    annotations = (
        labelling_tools.class_masks(record["mask"], labels) if "mask" in record else labelling_tools.drop_rivals(record)
    )
    name = record["image"] if "frame" not in record else f"frame_{record['frame']:06d}.png"
    return {"image": name, "width": record["width"], "height": record["height"], "annotations": annotations}


def write_image(item: Item, record: Record, annotation_format: str, path_of: Callable[[str], Path]) -> None:
    """Put a record's image where its format has it. A type that labelling tools cannot open becomes a PNG."""
    suffix, content = image_file(item)
    if PurePosixPath(record["image"]).suffix != suffix:
        record["image"] += suffix
    with atomic_write(path_of(f"{image_folder(annotation_format, None)}/{record['image']}"), sync=False) as file:
        file.write(content)


class LabelRanking:
    """The images to label next: those that the model is unsure of, and that are unlike one another."""

    def __init__(self, labeller: PseudoLabeller) -> None:
        self._labeller = labeller
        self._rows: list[tuple[str, int | None, float]] = []
        self._shortlist: list[tuple[float, int, Array]] = []

    def add(self, item: Item, found: Prediction) -> None:
        if found.is_final:
            raise InputError("--rank needs the model's scores, which this task's own `infer` replaces. Leave it out.")
        uncertainty = self._labeller.uncertainty(found)
        if found.feature_vector is not None:
            push = heapq.heappush if len(self._shortlist) < _SHORTLIST else heapq.heappushpop
            push(self._shortlist, (uncertainty, len(self._rows), found.feature_vector.copy()))
        self._rows.append((item.name, item.frame, uncertainty))

    def write(self, path: Path, top: int | None = None) -> list[tuple[str, int | None]]:
        """Returns the names and frames that it wrote."""
        by_uncertainty = sorted(range(len(self._rows)), key=lambda row: -self._rows[row][2])
        rows = [self._rows[row] for row in dict.fromkeys([*self._varied(), *by_uncertainty])][:top]
        write_csv(path, [("image", "frame", "uncertainty"), *rows])
        return [row[:2] for row in rows]

    def _varied(self) -> list[int]:
        """Each pick has the highest uncertainty times distance from those before, so near copies go to the end."""
        if not self._shortlist:
            return []
        worth, rows, vectors = map(np.array, zip(*self._shortlist, strict=True))
        vectors = at_unit_length(vectors - vectors.mean(0))
        apart, gaps, order = (1 - vectors @ vectors.T).clip(0, 1), np.ones(len(rows)), []
        for _ in rows:
            pick = int(np.argmax((worth + 1e-6) * gaps))
            order.append(int(rows[pick]))
            gaps = np.minimum(gaps, apart[pick])
            gaps[pick] = -1
        return order
