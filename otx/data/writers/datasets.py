"""A dataset with its images and subsets, in any format that can be written."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.errors import InputError, choices_hint
from otx.data.checks.verdicts import stated_verdict
from otx.data.index_maps import BACKGROUND_NAME
from otx.data.labels import defect_labels, label_names
from otx.data.records import ANOMALOUS, SHAPE_KINDS, Kind
from otx.data.splitting.frame_sequences import path_of
from otx.data.writers import through_datumaro
from otx.data.writers.images import check_file_names, image_file, unique_stems
from otx.data.writers.labelling_tools import WRITERS, Record, class_masks, image_folder
from otx.runtime.items import IGNORED, Item
from otx.runtime.media.images import encode_picture
from otx.runtime.records import truth_entries

Subsets = Mapping[str | None, Sequence[Item]]  # None for a dataset that is not divided

_EVERY_KIND = (*SHAPE_KINDS, Kind.LABELS)
# What each format holds, with the name of Datumaro's exporter for it, or None where the writer is ours.
TARGETS: dict[str, Mapping[Kind, str | None]] = {
    "coco": dict.fromkeys(_EVERY_KIND),
    "yolo": dict.fromkeys(_EVERY_KIND),
    "cvat": dict.fromkeys(_EVERY_KIND),
    "voc": {
        Kind.BOXES: "voc_detection",
        Kind.INSTANCES: "voc_instance_segmentation",
        Kind.PIXELS: "voc_segmentation",
        Kind.LABELS: "voc_classification",
    },
    "imagenet": {Kind.LABELS: None},
    "mvtec": {Kind.ANOMALY: None},
    "common_semantic_segmentation": {Kind.PIXELS: None},
    **{name: dict.fromkeys({*_EVERY_KIND} - {Kind.KEYPOINTS}, name) for name in ("datumaro", "datumaro_binary")},
    "label_me": dict.fromkeys((Kind.BOXES, Kind.INSTANCES, Kind.KEYPOINTS)),
    "dota": {Kind.ROTATED: "dota"},
    "kitti": {Kind.BOXES: "kitti_detection", Kind.PIXELS: "kitti_segmentation"},
    "camvid": {Kind.PIXELS: "camvid"},
    "cityscapes": {Kind.PIXELS: "cityscapes"},
    "open_images": dict.fromkeys((Kind.BOXES, Kind.LABELS), "open_images"),
    "wider_face": {Kind.BOXES: "wider_face"},
    "imagenet_txt": {Kind.LABELS: "imagenet_txt"},
}


def target_named(name: str) -> str:
    if (key := name.lower()) not in TARGETS:
        hint = choices_hint(key, TARGETS)
        raise InputError(f"There is no writer for the format '{name}'. {hint}")
    return key


def holds_crowds(name: str, kind: Kind) -> bool:
    return name in ("coco", "label_me") or TARGETS[name][kind] in through_datumaro.CROWD_FLAGS


def write_dataset(subsets: Subsets, schema: LabelSchemaEntity, kind: Kind, name: str, folder: Path) -> None:
    """Write items into an empty folder.

    Args:
        subsets: The items by "train", "val" and "test", or all under None.
        schema: The labels that they index.
        kind: Their annotations, which must be among the format's in `TARGETS`.
        name: The format.
        folder: Where to write.
    """
    if not holds_crowds(name, kind):
        subsets = {key: [replace(it, truth=it.truth.without_crowds()) for it in own] for key, own in subsets.items()}
    if exporter := TARGETS[name][kind]:
        through_datumaro.export(subsets, schema, kind, exporter, folder)
        return
    if kind is Kind.LABELS and name in ("imagenet", "yolo"):  # Ultralytics classifies from class folders
        files = _lay_out_class_folders(subsets, label_names(schema))
    elif name in WRITERS:
        files = _for_labelling_tool(subsets, label_names(schema), kind, name)
    elif name == "mvtec":
        files = _lay_out_mvtec(subsets, schema)
    else:
        files = _lay_out_mask_folders(subsets, label_names(schema))
    for path, content in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _name_items(subsets: Subsets, labels: Sequence[str] = ()) -> Iterator[tuple[str | None, Item, str]]:
    """Each item with its subset, and a stem that no other in the subset has."""
    for subset, items in subsets.items():
        yield from ((subset, item, stem) for item, stem in zip(items, unique_stems(items, labels), strict=True))


def _encode_image(item: Item, folder: str, stem: str) -> tuple[Path, bytes]:
    suffix, content = image_file(item)
    return Path(folder, stem + suffix), content


def _for_labelling_tool(subsets: Subsets, labels: Sequence[str], kind: Kind, name: str) -> Iterator[tuple[Path, bytes]]:
    records: dict[str | None, list[Record]] = {subset: [] for subset in subsets}
    for subset, item, stem in _name_items(subsets, labels):
        path, content = _encode_image(item, image_folder(name, subset), stem)
        yield path, content
        record = {"image": path.name, "width": item.width, "height": item.height}
        records[subset].append(record | {"annotations": _build_entries(item, labels, kind)})
    for file, content in WRITERS[name](records, labels).items():
        is_stuff = name == "coco" and kind is Kind.PIXELS  # tells readers that a mask is a class, not an object
        yield Path(file.replace("/instances_", "/stuff_") if is_stuff else file), content


def _build_entries(item: Item, labels: Sequence[str], kind: Kind) -> list[Record]:
    if kind is Kind.PIXELS:
        return class_masks(item.index_map(), [BACKGROUND_NAME, *labels]) if item.index_map else []
    return truth_entries(item, labels)


def _lay_out_class_folders(subsets: Subsets, labels: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
    check_file_names(labels)
    by_folder: dict[str | None, list[Item]] = {}
    for subset, item in ((subset, item) for subset, items in subsets.items() for item in items):
        if len(item.truth) != 1:
            message = f"{item.name} has {len(item.truth)} labels, but class folders hold one for each image."
            raise InputError(f"{message} Choose coco, cvat or datumaro.")
        by_folder.setdefault(f"{subset or '.'}/{labels[item.truth.labels[0]]}", []).append(item)
    return (_encode_image(item, str(folder), stem) for folder, item, stem in _name_items(by_folder))


def _lay_out_mvtec(subsets: Subsets, schema: LabelSchemaEntity) -> Iterator[tuple[Path, bytes]]:
    defects, names = set(defect_labels(schema)), label_names(schema)
    if not any(item.index_map for items in subsets.values() for item in items):
        # Without that folder, good/ and defect/ are two ordinary classes.
        yield Path("ground_truth/README.txt"), b"The defects of this anomaly set have no masks.\n"
    folders = {path_of(item).parent.name for items in subsets.values() for item in items}
    for subset, item, stem in _name_items(subsets, list(filter(stated_verdict, folders))):
        is_defective = bool(defects & set(item.truth.labels.tolist()))
        if not is_defective and all(stated_verdict(names[label]) == ANOMALOUS for label in item.truth.labels):
            raise InputError(
                f"{item.name}: is neither good nor defective. Give it a label with `is_anomalous` set right."
            )
        # MVTec has the masks of all subsets in one folder, so each subset's defects need a name of their own.
        defect = {"train": "defect_1", "val": "defect_2"}.get(subset or "", "defect")
        yield _encode_image(item, f"{subset or '.'}/{defect if is_defective else 'good'}", stem)
        if is_defective and item.index_map:
            mask = (item.index_map() > 0) * np.uint8(255)
            yield Path("ground_truth", defect, f"{stem}_mask.png"), encode_picture(mask, ".png")


def _lay_out_mask_folders(subsets: Subsets, labels: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
    depth = np.uint8 if len(labels) < 255 else np.uint16
    names = dict(enumerate([BACKGROUND_NAME, *labels])) | {np.iinfo(depth).max: "ignored"}
    for subset in subsets:
        yield Path(subset or ".", "dataset_meta.json"), json.dumps({"label_map": names}, indent=1).encode()
    for subset, item, stem in _name_items(subsets):
        yield _encode_image(item, f"{subset or '.'}/images", stem)
        indices = item.index_map() if item.index_map else np.zeros((item.height, item.width))
        values = np.where(indices == IGNORED, np.iinfo(depth).max, indices.astype(np.int32)).astype(depth)
        yield Path(subset or ".", "masks", f"{stem}.png"), encode_picture(values, ".png")
