"""Pascal VOC: an XML file for each image, in Annotations or beside it, and optionally masks and subset lists."""

from collections.abc import Iterator, Set
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.data import documents, files
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import is_set, label_name, other_fields, stated_size, text_of
from otx.data.files import IMAGE_FOLDERS, files_in, files_under, find_subfolder, subset_named
from otx.data.formats.mask_folders import find_legend, legend_labels, mask_samples
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME, MaskReading, read_mask_values, scan_mask
from otx.data.records import SHAPE_KINDS, TASK_KINDS, Contents, Format, Kind, Legend, Part, Sample, Shape
from otx.data.shapes import box_shape
from otx.runtime.geometry import masks
from otx.runtime.geometry.rectangles import corners_of
from otx.runtime.inputs import IMAGE_SUFFIXES, fold_name

_MARK = r"<annotation[\s>]"
_FIELDS = {"name", "bndbox", "robndbox", "polygon", "difficult", "attributes", "type"}
_IMAGE_FIELDS = {"folder", "filename", "path", "source", "owner", "size", "segmented", "object"}
_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)


def find(folder: Path, kind: Kind | None) -> list[Part]:
    images = find_subfolder(folder, *IMAGE_FOLDERS)
    annotations = find_subfolder(folder, "Annotations", "xmls", "labels") if images else folder
    candidates = files_under(annotations, {".xml"}) if images else files_in(folder, {".xml"})
    described = documents.first_mentions(candidates, _MARK)
    segmented = bool(images) and any(files_under(find_subfolder(folder, "SegmentationClass")))
    if not (described or segmented) or not (images or files_in(folder)):
        return []
    task = TaskType.DETECTION if described else TaskType.SEGMENTATION
    masked = segmented and (kind not in (None, Kind.BOXES) or not described)
    sets = find_subfolder(folder, "ImageSets")
    preferred = find_subfolder(sets, *(("Segmentation", "Main") if masked else ("Main", "Segmentation"))) or sets
    lists = {file: subset_named(file.stem) for file in files_in(preferred, {".txt"}) if subset_named(file.stem)}
    if list(lists.values()).count("train") > 1:
        lists = {file: subset for file, subset in lists.items() if file.stem.lower() != "trainval"}
    if images and lists:
        return [Part(f, subset, partial(_read, folder, f, images, annotations), task) for f, subset in lists.items()]
    pairs = files.subset_pairs(images or folder, annotations or folder)
    return [Part(own, subset, partial(_read, folder, None, own, xml), task) for subset, own, xml in pairs]


def _read(
    root: Path, listing: Path | None, images: Path, xml: Path | None, findings: Findings, task: TaskType | None
) -> Contents:
    def pair(top: Path | None, suffixes: Set[str], mark: str = "") -> Iterator[files.Pair]:
        found = list(files_under(top, suffixes))
        pairs = documents.pair_sidecars(images, found, top, None if listing else mark, findings)
        return _keep_listed(pairs, images, listing, findings) if listing else pairs

    kind = TASK_KINDS[task] if task else None
    classes, objects = find_subfolder(root, "SegmentationClass"), find_subfolder(root, "SegmentationObject")
    legend, described = find_legend(root, findings), any(files_under(xml, {".xml"}))
    if classes is None or (described and (kind in (None, Kind.BOXES) or (kind is not Kind.PIXELS and not objects))):
        return Contents(files.read_samples(pair(xml, {".xml"}, _MARK), _describe, findings), legend_labels(legend))
    if legend is None:
        findings.warn(classes, "no label names", "There is no labelmap.txt, so the 20 classes of VOC are assumed.")
        legend = Legend(dict(enumerate(_CLASSES.split())) | {255: IGNORED_NAME})
    if not legend.colours:
        legend = Legend(legend.indices, {_palette_colour(index): name for index, name in legend.indices.items()})
    samples = mask_samples(list(pair(classes, IMAGE_SUFFIXES)), legend, findings)
    if objects and kind is not Kind.PIXELS:
        samples = _read_instances(samples, classes, objects, findings)
    return Contents(samples, legend_labels(legend))


def _keep_listed(pairs: Iterator[files.Pair], images: Path, listing: Path, findings: Findings) -> Iterator[files.Pair]:
    by_stem = {fold_name(pair[0].relative_to(images).with_suffix("").as_posix()): pair for pair in pairs}
    paths = {line: Path(fold_name(line.strip('"')).replace("\\", "/")) for _, line in documents.read_lines(listing)}
    stems = {(p.with_suffix("") if p.suffix in IMAGE_SUFFIXES else p).as_posix(): line for line, p in paths.items()}
    for stem, line in stems.items():
        if pair := by_stem.get(stem) or by_stem.get(stem.rpartition("/")[2]):
            yield pair
        else:
            findings.lack_image(listing, line)


def _describe(sample: Sample, findings: Findings) -> None:
    root = documents.read_xml(sample.origin)
    if root.tag != "annotation":
        raise Malformed(f"it starts with <{root.tag}>, not <annotation>")
    sample.size = stated_size(root.findtext("size/height", "").strip(), root.findtext("size/width", "").strip())
    findings.skip(sample.origin, *other_fields(root, _IMAGE_FIELDS))
    for position, element in enumerate(root.findall("object"), 1):
        attributes = {each.findtext("name", ""): each.findtext("value") for each in element.iter("attribute")}
        findings.skip(sample.origin, *other_fields(element, _FIELDS), *other_fields(attributes, {"rotation"}))
        with findings.parsing(sample.origin, f"Object {position}"):
            shape = _read_shape(element, attributes.get("rotation"))
            sample.shapes.append(shape._replace(crowd=is_set(element.findtext("difficult"))))


def _read_shape(element: Element, rotation: str | None) -> Shape:
    def numbers(parent: str, *names: str) -> list[float]:
        if (inner := element.find(parent)) is None:  # two plain names are found far sooner than one path
            raise KeyError(parent)
        return [float(text_of(inner, name).replace(",", ".")) for name in names]

    name = label_name(element.findtext("name"))
    if element.find("robndbox") is not None:
        rectangle = np.array(numbers("robndbox", "cx", "cy", "w", "h", "angle"))
        return Shape(name, polygons=[corners_of(rectangle)], rotated=True)
    corners = len(points) // 2 if (points := element.find("polygon")) is not None and points.findtext("x1") else 0
    polygon = [numbers("polygon", f"x{corner}", f"y{corner}") for corner in range(1, corners + 1)]
    box = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
    return Shape(name, box, [polygon]) if polygon else box_shape(name, box, float(rotation or 0))  # from CVAT


def _read_instances(samples: Iterator[Sample], classes: Path, objects: Path, findings: Findings) -> Iterator[Sample]:
    """Replace each class mask by the objects of the mask with the same name in SegmentationObject."""
    for sample in samples:
        findings.use(sample.origin)
        with findings.parsing(file := objects / sample.origin.relative_to(classes)):
            scan = scan_mask(sample.origin, declared=True)
            names = MaskReading([scan], None).names(scan, sample.legend)
            if None in names.values():
                yield sample  # the shared check lists the undeclared values
                continue
            class_values, instances = read_mask_values(sample.origin), read_mask_values(file)
            labelled = np.isin(class_values, [v for v in names if names[v] not in (BACKGROUND_NAME, IGNORED_NAME)])
            shapes = []
            for instance in np.unique(instances[labelled & (instances != 0)]):
                region = labelled & (instances == instance)
                values, counts = np.unique(class_values[region], return_counts=True)
                shapes.append(Shape(str(names[int(values[counts.argmax()])]), mask=masks.encode(region)))
            yield Sample(sample.image, file, scan.size, shapes=shapes)


def _palette_colour(index: int) -> int:
    """VOC spreads the index's bits over red, green and blue, high bit first."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


FORMAT = Format("voc", SHAPE_KINDS, find, companions="(^|/)imagesets/")
