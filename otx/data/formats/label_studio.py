"""Label Studio's JSON export, beside its images and perhaps its labelling config."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np

from otx.api.entities.shapes.keypoints import VISIBLE
from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import Record, label_name, mentions, read_json, read_xml, stated_size
from otx.data.files import ImageFinder, files_in, files_under, find_child, subset_in
from otx.data.label_studio import CONFIG_FILE, LabelConfig, read_shape
from otx.data.records import SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import NamedPoint, attach_poses, build_pose
from otx.runtime.inputs import IMAGE_SUFFIXES


def find(folder: Path, kind: Kind | None) -> list[Part]:
    """An export is named after its time, and the newest comes first."""
    files = [file for file in files_in(folder, {".json"})[:20] if mentions(file, r'"completed_by"\s*:')]
    return [Part(file, subset_in(file.stem), partial(_read, folder, file)) for file in reversed(files)]


def _read(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    if not (config_file := find_child(folder, CONFIG_FILE)):
        return Contents(_read_tasks(folder, file, findings))
    config = LabelConfig.parse(read_xml(config_file))
    labels, is_multi_label = list(map(label_name, config.labels)), config.options.get("choice") == "multiple"
    return Contents(_read_tasks(folder, file, findings), labels, {name: [name] for name in labels if is_multi_label})


def _read_tasks(folder: Path, file: Path, findings: Findings) -> Iterator[Sample]:
    """Predictions are passed over: only what someone has submitted is a label."""
    finder = ImageFinder(folder, subset_in(file.stem), findings)
    # An upload loses its spaces and punctuation, and gains a prefix.
    originals = {re.sub(r"[^-\w.]", "", each.name.replace(" ", "_")): each.name for each in files_under(folder)}
    for number, task in enumerate(read_json(file), 1):
        with findings.parsing(file, f"Task {task.get('id', number) if isinstance(task, dict) else number}"):
            submitted = [each for each in task.get("annotations", ()) if not each.get("was_cancelled")]
            if len(submitted := [each for each in submitted if each.get("ground_truth")] or submitted) > 1:
                raise Malformed("it is annotated twice, and only one of the two can be right")
            if not submitted:
                continue
            names = (unquote(str(value).rpartition("?d=")[2]) for value in task["data"].values())
            name = next((each for each in names if each.lower().endswith(tuple(IMAGE_SUFFIXES))), None)
            name = name or task["data"]["image"]
            if (uploaded := PurePosixPath(name).name) not in originals:
                name = originals.get(re.sub(r"^[0-9a-f]{8}-", "", uploaded), name)
            if image := finder.find(name, file):
                yield _read_regions(Sample(image, file), submitted[0]["result"], findings)


def _read_regions(sample: Sample, regions: list[Record], findings: Findings) -> Sample:
    shapes: list[tuple[object, Shape]] = []
    points: list[tuple[object, NamedPoint]] = []
    for region in regions:
        value = region.get("value", {})
        kind = (
            next((key for key in value if value[key] and key.endswith(("choices", "labels"))), None) or region["type"]
        )
        if kind == "choices" and not value.keys() & {"x", "points", "rle"}:  # those would describe one object
            sample.tags += map(label_name, value[kind])
        elif kind.endswith("labels") and value[kind] and value.keys() & {"x", "points", "rle"}:
            sample.size = stated_size(height := region["original_height"], width := region["original_width"])
            for name in map(label_name, value[kind]):
                if shape := read_shape(name, region):
                    shapes.append((region.get("id"), shape))
                else:
                    place = float(value["x"]) * width / 100, float(value["y"]) * height / 100
                    points.append((region.get("parentID"), (name, *place, VISIBLE)))
        elif not any(other.get("id") == region.get("id") and other["type"] == "labels" for other in regions):
            findings.skip(sample.origin, kind)
    poses = defaultdict(list)
    for parent, point in points:
        poses[parent or _find_owner(point, shapes)].append(point)
    shapes += [(owner, Shape("", pose=build_pose(own))) for owner, own in poses.items()]
    sample.shapes = [shape for _, shape in attach_poses(shapes)]
    return sample


def _find_owner(point: NamedPoint, shapes: list[tuple[object, Shape]]) -> object:
    """The only shape, or else the only one around the point. Without shapes, an image's points are one object."""
    corners = ((key, shape.points()) for key, shape in shapes)
    around = [
        key
        for key, own in corners
        if len(shapes) == 1 or (np.clip(point[1:3], own.min(0), own.max(0)) == point[1:3]).all()
    ]
    if shapes and len(around) != 1:
        raise Malformed(f"its point '{point[0]}' lies in {len(around)} boxes, so it has to be nested under its own")
    return next(iter(around), None)


FORMAT = Format("label_studio", SHAPE_KINDS | {Kind.LABELS}, find, companions=r"(^|/)(tasks\.json|label_config\.xml)$")
