"""A text file for each image: YOLO, as Darknet, Ultralytics and Roboflow lay it out, and DOTA."""

import re
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import yaml

from otx.api.entities.shapes.keypoints import Skeleton
from otx.api.entities.task_type import TaskType
from otx.data import documents, files
from otx.data.checks.problems import MALFORMED, Findings, Malformed
from otx.data.documents import Record, label_name, mentions, read_json, read_lines, read_text, row_fields
from otx.data.files import IMAGE_FOLDERS, ImageFinder, files_in, files_under, find_child, find_subfolder, subset_named
from otx.data.records import OBJECT_KINDS, SHAPE_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.data.shapes import box_from_centre, read_pose, read_skeleton
from otx.runtime.inputs import fold_name

_ROW = r"(?m)^[\s\"]*\d+(?:\.0*)?(?:[ \t\xa0,;|\"]+[-+\d.e]+){4}"
_MOST_KEYPOINTS = 1000
_NAME_FILES = ("obj.names", "classes.names", "classes.txt", "_darknet.labels")
_DOTA_ROW = r"(?m)^\s*(?:[-+\d.e]+[\s,;|]+){8}\S"


class _Names(NamedTuple):
    by_number: dict[int, str]
    file_name: str = ""
    skeletons: Mapping[int, Skeleton] = {}  # by class, in a pose dataset
    numbers_per_point: int = 3


class _TextLoader(yaml.BaseLoader):
    """All values are text, so that a class named "no" does not become False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
            raise Malformed(f"the mapping from line {node.start_mark.line + 1} has a key twice")
        return mapping


def find(folder: Path, kind: Kind | None) -> list[Part]:
    if subset_named(folder.name) and _read_declared_subsets(folder.parent):
        return []  # the parent folder's files assign the images to subsets
    if declared := _read_declared_subsets(folder):
        return [Part(source, subset, partial(_read, folder, source, None)) for subset, source in declared]
    homes = documents.find_sidecars(folder, ("labels", "Annotations"), {".txt"}, _ROW)
    return files.pair_parts(*homes, partial(_read, folder)) if homes else []


def _find_settings_file(folder: Path) -> Path | None:
    candidates = sorted(files_in(folder, {".yaml", ".yml"}), key=lambda file: file.stem.lower() != "data")
    return next((file for file in candidates if mentions(file, r"\bnames['\"]?\s*:")), None)


def _read_settings(file: Path) -> Record:
    try:
        return yaml.load(read_text(file), _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Malformed("it is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from error


def _read_declared_subsets(folder: Path) -> list[tuple[str | None, Path]]:
    """The lists or folders of images for each subset, unless the folder names already say the same."""
    file = _find_settings_file(folder)
    has_names = file or find_child(folder, *_NAME_FILES, "obj.data")
    if not (has_names or any(files_under(find_subfolder(folder, "labels"), {".txt"}))):
        return []
    named = [listing for listing in files_in(folder, {".txt"}) if subset_named(listing.stem)]
    listings = documents.find_matching_files(named, r"(?m)\.(jpe?g|png|bmp|tiff?|webp)\s*$")
    lists = [(subset_named(listing.stem), listing) for listing in listings]
    try:
        settings = _read_settings(file) if file else {}
        entries = [
            (subset_named(key), _find_inside(folder, entry))
            for key, value in settings.items()
            for entry in (value if isinstance(value, list) else [value])
            if subset_named(key) and entry
        ]
    except MALFORMED:  # reported when the names are read
        return lists
    # Ultralytics demands a `val`, so a set without one names its training images again.
    found = [
        (subset, path) for subset, path in entries if path and (subset == "train" or ("train", path) not in entries)
    ]
    conventional = all(subset in map(subset_named, path.relative_to(folder).parts) for subset, path in found)
    if conventional and all(path.is_dir() for _, path in found):
        return [] if found else lists
    return found + [(subset, listing) for subset, listing in lists if subset not in dict(found)]


def _find_inside(folder: Path, entry: str) -> Path | None:
    """The longest end of a path, perhaps from another computer, that exists in the folder."""
    parts = [part for part in re.split(r"[\\/]", entry) if part not in ("", ".", "..") and ":" not in part]
    tails = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((tail for tail in tails if tail.exists()), None)


def _read(folder: Path, source: Path, labels: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    names = _read_names(folder, labels, findings)
    if source.is_dir():
        labels = labels or _find_label_folder(folder, source)
        texts = [file for file in files_under(labels, {".txt"}) if file.name.lower() not in _NAME_FILES]
        pairs = documents.pair_sidecars(source, texts, labels, _ROW, findings)
    else:
        pairs = _read_listed_pairs(folder, source, findings)
    return Contents(files.read_samples(pairs, partial(_describe, names), findings), list(names.by_number.values()))


def _find_label_folder(root: Path, images: Path) -> Path:
    for top in islice((images, *images.parents), len(images.parts) - len(root.parts)):
        if top.name.lower() in map(str.lower, IMAGE_FOLDERS) and (labels := find_subfolder(top.parent, "labels")):
            return labels / images.relative_to(top)
    return images


def _read_listed_pairs(folder: Path, listing: Path, findings: Findings) -> Iterator[tuple[Path, Path | None]]:
    finder = ImageFinder(folder, None, findings)
    texts: dict[Path, dict[str, Path]] = {}
    for line in dict.fromkeys(line for _, line in read_lines(listing)):
        if image := finder.find(line, listing):
            if image.parent not in texts:
                homes = image.parent, _find_label_folder(folder, image.parent)
                texts[image.parent] = {fold_name(f.stem): f for home in homes for f in files_in(home, {".txt"})}
            yield image, texts[image.parent].get(fold_name(image.stem))


def _read_names(folder: Path, labels: Path | None, findings: Findings) -> _Names:
    for home in (folder, labels, folder.parent if subset_named(folder.name) else None):
        if file := home and _find_settings_file(home):
            with findings.parsing(file):
                settings = _read_settings(file)
                listed = settings["names"]
                pairs = list(listed.items() if isinstance(listed, dict) else enumerate(listed))
                if isinstance(listed, str) or not all(isinstance(name, str) for _, name in pairs):
                    raise Malformed("its names are neither a list of names nor a mapping from numbers to names")
                by_number = dict(sorted((int(key), label_name(name)) for key, name in pairs))
                if int(settings.get("nc") or len(pairs)) != len(pairs):
                    raise Malformed(f"its nc is {settings['nc']}, but it has {len(pairs)} names")
                return _add_skeletons(_Names(by_number, file.name), settings)
        elif file := find_child(home, *_NAME_FILES) or next(iter(files_in(home, {".names"})), None):
            with findings.parsing(file):
                if lines := read_text(file).strip().splitlines():
                    return _Names(dict(enumerate(label_name(line) for line in lines if line.strip())), file.name)
    if (file := find_child(folder, "notes.json")) and mentions(file, '"categories"'):  # from Label Studio
        with findings.parsing(file):
            categories = read_json(file)["categories"]
            return _Names({int(each["id"]): label_name(each["name"]) for each in categories}, file.name)
    findings.warn(folder, "no label names", "No data.yaml or obj.names has names, so classes are named by number.")
    return _Names({})


def _add_skeletons(names: _Names, settings: Record) -> _Names:
    if "kpt_shape" not in settings:
        return names
    count, width = map(int, settings["kpt_shape"])
    if width not in (2, 3) or not 0 < count <= _MOST_KEYPOINTS:
        raise Malformed(f"its kpt_shape is not a count of up to {_MOST_KEYPOINTS} keypoints, and then 2 or 3")
    named = settings.get("kpt_names") or {}
    by_class = {n: named.get(str(n)) if isinstance(named, dict) else named for n in names.by_number}
    skeletons = {number: read_skeleton(settings, own, count) for number, own in by_class.items()}
    return names._replace(skeletons=skeletons, numbers_per_point=width)


def _describe(names: _Names, sample: Sample, findings: Findings) -> None:
    sample.fractional = True
    for number, line in read_lines(sample.origin):
        with findings.parsing(sample.origin, f"Line {number}"):
            index, *values = map(float, row_fields(line))
            if not index.is_integer() or index < 0:
                raise Malformed(f"it starts with {index:g}, which is not the number of a class")
            if names.by_number and index not in names.by_number:
                known = f"{names.file_name}, which has {len(names.by_number)}, counted from 0"
                raise Malformed(f"the class {index:g} has no name in {known}")
            name = names.by_number.get(int(index), f"class_{index:.0f}")
            if len(values) in (4, 5) or (len(values) > 5 and (names.skeletons or _are_keypoints(values[4:]))):
                shape = Shape(name, box_from_centre(*values[:4]))
                if names.skeletons and len(values) > 5:
                    pose = read_pose(names.skeletons[int(index)], values[4:], names.numbers_per_point)
                    shape = shape._replace(pose=pose)
                elif len(values) > 4:
                    findings.skip(sample.origin, "confidence" if len(values) == 5 else "keypoints without a kpt_shape")
                sample.shapes.append(shape)
            elif len(values) >= 6 and len(values) % 2 == 0:
                sample.shapes.append(Shape(name, polygons=[values], rotated=len(values) == 8))
            else:
                raise Malformed(f"it has {len(values)} numbers after the class, which is neither a box nor a polygon")


def _are_keypoints(values: list[float]) -> bool:
    """Whether they are triples of x, y and a visibility of 0, 1 or 2, which no polygon's corners could be."""
    flags = set(values[2::3])
    return not len(values) % 3 and flags <= {0, 1, 2} and bool(2 in flags or len(values) % 2 or not any(values))


def _find_dota(folder: Path, kind: Kind | None) -> list[Part]:
    images = find_subfolder(folder, *IMAGE_FOLDERS)
    labels = find_subfolder(folder, "labelTxt", "labelTxt-v1.0", "labelTxt-v1.5", "labelTxt-v2.0", "annfiles")
    return files.pair_parts(images, labels, _read_dota, TaskType.ROTATED_DETECTION) if images and labels else []


def _read_dota(images: Path, labels: Path | None, findings: Findings, task: TaskType | None) -> Contents:
    pairs = documents.pair_sidecars(images, list(files_under(labels, {".txt"})), labels, _DOTA_ROW, findings)
    return Contents(files.read_samples(pairs, _describe_dota, findings))


def _describe_dota(sample: Sample, findings: Findings) -> None:
    """Each line has four corners in pixels, a class name and a difficulty."""
    for number, line in read_lines(sample.origin):
        if re.match(r"(imagesource|gsd|acquisition dates?)\s*:", line, re.IGNORECASE):
            continue
        with findings.parsing(sample.origin, f"Line {number}"):
            fields = row_fields(line)
            if len(fields) < 9:
                raise Malformed(f"it has {len(fields)} values, not eight coordinates and a class name")
            difficulty = fields.pop() if len(fields) > 9 and fields[-1] in ("0", "1", "2") else "0"
            name = label_name(" ".join(fields[8:]))
            corners = [float(value) for value in fields[:8]]
            sample.shapes.append(Shape(name, polygons=[corners], crowd=difficulty != "0", rotated=True))


FORMAT = Format("yolo", SHAPE_KINDS, find)
DOTA = Format("dota", OBJECT_KINDS, _find_dota)
