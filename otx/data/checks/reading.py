"""One pass over a dataset's samples, with the checks that every format shares."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from otx.api.entities.task_type import TaskType
from otx.api.utils.image_files import Header, UnreadableImage, read_header, verify_image
from otx.data import index_maps, records
from otx.data.checks.prelabels import drop_unchecked
from otx.data.checks.problems import UNREADABLE_IMAGE, UNREADABLE_VIDEO, Findings, Malformed
from otx.data.digests import file_digest, hash_pixels, source_digest
from otx.data.documents import label_name
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME, MaskFile, MaskReading, Scan
from otx.data.records import IGNORE_LABEL, Kind, Legend, Part, Sample, annotation_kind
from otx.data.shapes import check_objects, in_pixels, wrong_units
from otx.runtime.items import IGNORED, Annotations, Array, Item
from otx.runtime.machine import chunks, usable_cpus
from otx.runtime.media.images import FileSource

logger = logging.getLogger(__name__)

_BATCH, _SHARE = 256, 16  # samples that are held at once, and that a thread takes at a time
_MOST_THREADS = 8
_NO_CLASSES = (IGNORE_LABEL, "_background_")  # LabelMe lists these among the classes


@dataclass(slots=True)
class Entry:
    """An item whose labels still index `Reader.numbers`, with what the later checks need to know about it."""

    item: Item
    image: Path
    findings: Findings
    mask: tuple[Path, Scan, Legend | None] | None = None
    ignored: Annotations | None = None  # regions that count for no class
    is_presumed_good: bool = False


@dataclass(slots=True)
class _Inspection:
    sample: Sample
    header: Header | None = None
    digest: bytes = b""
    pixel_digest: bytes = b""  # of the upright image, if it was asked for
    scans: dict[Path, Scan] = field(default_factory=dict)  # of its masks
    failure: UnreadableImage | None = None


class Reader:
    """Reads parts into entries, numbering label names as they come."""

    def __init__(
        self, task: TaskType, known: Sequence[str] = (), skips_unlabeled: bool = False, by_pixels: bool = False
    ) -> None:
        """A name that differs from one of `known`, a model's labels, only by its Unicode form is taken as that."""
        self._spellings = {label_name(name): name for name in known} | {name: name for name in known}
        self._by_form = {_normalize_name(name): name for name in known}
        self.task, self.kind = task, annotation_kind(task)
        self.skips_unlabeled, self.by_pixels = skips_unlabeled, by_pixels
        self.numbers: dict[str, int] = {}
        self.entries: dict[str, list[Entry]] = {}
        self.skipped: dict[str, int] = {}
        self.declared: dict[str, None] = {}  # these three describe the first subset that is read
        self.groups: dict[str, Sequence[str]] = {}
        self.parents: dict[str, str] = {}
        self.declared_by: dict[Path, set[str]] = defaultdict(set)  # by data root
        self.listed: set[tuple[str | int, ...]] = set()
        self.tally: Counter[str] = Counter()

    @property
    def all_entries(self) -> list[Entry]:
        return [entry for entries in self.entries.values() for entry in entries]

    def read(self, subset: str, part: Part, findings: Findings) -> None:
        entries = self.entries.setdefault(subset, [])
        earlier_problems = len(findings.problems)
        tally: Counter[str] = Counter()
        findings.use(part.path)
        declared = self.declared_by[findings.root]
        with findings.parsing(part.path, "The file" if part.path.is_file() else "The folder"):
            contents = part.read(findings, self.task)
            labels = [self._spell(name) for name in contents.labels if name not in _NO_CLASSES]
            declared.update(labels)
            if subset == next(iter(self.entries)):
                names = index_maps.class_names(labels) if self.kind is Kind.PIXELS else labels
                self.declared |= dict.fromkeys(names)
                self.groups |= {group: list(map(self._spell, own)) for group, own in contents.groups.items()}
                self.parents |= {self._spell(name): self._spell(top) for name, top in contents.parents.items()}
            for inspection in _inspect_in_threads(
                self._screen(subset, contents.samples, part, findings), self.by_pixels
            ):
                sample = inspection.sample
                if inspection.header is None:
                    cause = inspection.failure and inspection.failure.cause
                    findings.warn(sample.image, UNREADABLE_IMAGE, f"It cannot be read ({cause}); left out.")
                    continue
                with findings.parsing(sample.origin, f"The entry for {sample.image.name}"):
                    entries.append(self._make_entry(inspection, inspection.header, findings, tally))
        if fault := wrong_units(tally):
            findings.error(part.path, "wrong units", f"{fault} Check the units and the order of the coordinates.")
        self.tally += tally
        unreadable = [p for p in findings.problems[earlier_problems:] if p.kind in (UNREADABLE_IMAGE, UNREADABLE_VIDEO)]
        self.skipped[subset] = self.skipped.get(subset, 0) + len(unreadable)

    def resolve_masks(self, model_labels: Sequence[str] | None) -> None:
        """Give the entries with mask files their truth, now that all the values are known."""
        masked = [(entry, *entry.mask) for entry in self.all_entries if entry.mask]
        reading = MaskReading([scan for _, _, scan, _ in masked], model_labels)
        if any(legend is None for *_, legend in masked):
            guessed = [*reading.guessed.indices.values(), *reading.guessed.colours.values()]
            logger.info("The masks have no dataset_meta.json, so their classes are named %s.", ", ".join(guessed))
            self.declared |= dict.fromkeys(guessed)
        if masked and self.kind in records.OBJECT_KINDS:
            message = "The masks give only classes, so objects of one class that touch count as one."
            masked[0][0].findings.warn(masked[0][1].parent, "objects from class masks", message)
        for entry, path, scan, legend in masked:
            names = reading.names(scan, legend)
            if undeclared := [value for value, name in names.items() if name is None]:
                message = (
                    f"The values {index_maps.describe_values(scan, undeclared)} belong to no class. Declare them in "
                    "dataset_meta.json, or save the mask as PNG without smoothing."
                )
                entry.findings.error(path, "undeclared mask values", message)
            index_map = MaskFile(path, {value: self._index(name or IGNORED_NAME) for value, name in names.items()})
            if self.kind is Kind.PIXELS:
                truth = index_maps.classes_present(index_map.meanings.values())
                entry.item = replace(entry.item, truth=truth, index_map=index_map)
            else:
                entry.item = replace(entry.item, truth=index_maps.extract_objects(index_map()))

    def _screen(self, subset: str, samples: Iterable[Sample], part: Part, findings: Findings) -> Iterator[Sample]:
        """Each image once. One without an annotation file is background, unless most are: labelling is half done."""
        total, bare = 0, 0
        for sample in drop_unchecked(samples, findings):
            findings.use(sample.image, sample.origin, sample.mask, *sample.further_masks)
            total += 1
            if self.kind in records.SHAPE_KINDS and sample.origin is sample.image and not sample.clip:
                effect = "is left out" if self.skips_unlabeled else "counts as background"
                findings.warn(sample.image, "image without annotations", f"It has no annotations, and {effect}.")
                if self.skips_unlabeled:
                    continue
                bare += 1
            span = (sample.clip.start, sample.clip.stop, sample.clip.key) if sample.clip else ()
            if (key := (subset, str(sample.image), *span)) in self.listed:
                message = f"{sample.image.name} is already in the {subset} data; this second entry is left out."
                findings.warn(sample.origin, "image listed twice", message)
            else:
                self.listed.add(key)
                yield sample
        if 2 * bare > total > 1:
            message = (
                f"{bare} of {total} images have no annotations. If they show no object, give each an empty annotation "
                "file or row. If not, leave them out with --skip-unlabeled-images."
            )
            findings.error(part.path, "mostly without annotations", message)

    def _number(self, name: str) -> int:
        return self.numbers.setdefault(name if name in self.numbers else self._spell(name), len(self.numbers))

    def _spell(self, name: str) -> str:
        """The spelling in which the class came first."""
        if name not in self._spellings:
            self._spellings[name] = first = self._by_form.setdefault(_normalize_name(name), name)
            if first != name:
                logger.warning("'%s' and '%s' differ only by Unicode form, so are one class.", first, name)
        return self._spellings[name]

    def _index(self, name: str) -> int:
        role = index_maps.role_of(name)
        return 0 if role == BACKGROUND_NAME else IGNORED if role == IGNORED_NAME else self._number(name) + 1

    def _make_entry(self, inspection: _Inspection, header: Header, findings: Findings, tally: Counter[str]) -> Entry:
        sample = inspection.sample
        if header.unused_bands:
            message = f"{header.unused_bands} bands after the first three are unused."
            findings.warn(sample.image, "unused bands", message)
        if header.pages > header.used_pages:
            left_out = " to ".join(map(str, sorted({header.used_pages + 1, header.pages})))
            findings.warn(sample.image, "unused pages", f"Not all its pages are used. Left out: page {left_out}.")
        if inspection.failure:
            findings.error(sample.origin, "unreadable mask", f"{inspection.failure} Replace the mask.")
        size = self._check_size(inspection, header, findings)
        height, width = size or header.upright_size
        source = FileSource(sample.image, upright=(height, width) == header.upright_size)
        item = Item(source, findings.relative(sample.image), width, height, digest=inspection.digest)
        item = replace(item, pixel_digest=inspection.pixel_digest) if source.upright else item
        if sample.clip:
            item = replace(sample.clip.item(item.name), digest=item.digest)
        entry = Entry(item, sample.image, findings, is_presumed_good=sample.is_presumed_good)
        if size and sample.mask and inspection.scans and self.kind is not Kind.ANOMALY:
            entry.mask = sample.mask, inspection.scans[sample.mask], sample.legend
        if self.kind in records.WHOLE_IMAGE_KINDS:
            findings.skip(sample.origin, *("object" for _ in sample.shapes))
            labels = np.array([self._number(name) for name in dict.fromkeys(sample.tags)], np.int64)
            entry.item = replace(item, truth=Annotations(labels))
            if size and inspection.scans:
                entry.item = replace(entry.item, index_map=_make_defect_map(inspection.scans, int(labels[0]) + 1))
        elif size and not sample.mask:
            findings.skip(sample.origin, *("image label" for _ in sample.tags))
            self._add_objects(entry, sample, tally)
        return entry

    def _check_size(self, inspection: _Inspection, header: Header, findings: Findings) -> tuple[int, int] | None:
        """The size of the view that was labelled; None, after an error, if the image has no such view."""
        sample, scan = inspection.sample, next(iter(inspection.scans.values()), None)
        stated = scan.size if scan else None if self.kind is Kind.LABELS else sample.size
        if stated is None or stated == header.upright_size:
            return header.upright_size
        if stated == (header.height, header.width):
            message = "Its annotations fit only the unrotated pixels, so its EXIF rotation is not applied."
            findings.warn(sample.image, "EXIF rotation not applied", message)
            return stated
        height, width = header.upright_size
        message = (
            f"It is made for an image of {stated[1]} x {stated[0]}, but {sample.image.name} is {width} x {height}. "
            "Use the image that was labelled, or correct the size."
        )
        record = findings.warn if self.task.is_global else findings.error
        record(sample.mask or sample.origin, "wrong size", message)
        return None

    def _add_objects(self, entry: Entry, sample: Sample, tally: Counter[str]) -> None:
        def warn(kind: str, message: str) -> None:
            entry.findings.warn(sample.origin, kind, f"In {sample.image.name}, {message}")

        item = entry.item
        size = item.height, item.width
        shapes = [in_pixels(shape, *size) for shape in sample.shapes] if sample.fractional else sample.shapes
        if self.kind is not Kind.KEYPOINTS:
            entry.findings.skip(sample.origin, *("keypoints" for shape in shapes if shape.pose))
        if self.kind is Kind.PIXELS:
            shapes = [shape._replace(crowd=False) for shape in shapes]  # a crowd's pixels are still of its class
            indices = [self._index(shape.label) for shape in shapes]
            painted = check_objects(shapes, indices, self.kind, size, warn, tally)
            painted.labels[painted.is_crowd] = IGNORED
            entry.item = index_maps.with_painted_map(item, painted.masks or [], painted.labels.tolist())
            return
        if ignored := [shape for shape in shapes if shape.label == IGNORE_LABEL]:
            entry.ignored = check_objects(ignored, [0] * len(ignored), self.kind, size, warn, Counter())
        shapes = [shape for shape in shapes if shape.label not in _NO_CLASSES]
        if crowds := sum(shape.crowd for shape in shapes):
            warn("crowd region", f"{crowds} regions are marked as crowds or as difficult; neither learned nor scored.")
        labels = [self._number(shape.label) for shape in shapes]
        entry.item = replace(item, truth=check_objects(shapes, labels, self.kind, size, warn, tally))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", label_name(name))


def _make_defect_map(scans: dict[Path, Scan], defect: int) -> Callable[[], Array]:
    """Any value marks a defect, except the darker half of a soft or JPEG edge."""
    if len({scan.size for scan in scans.values()}) > 1:
        raise Malformed("its masks differ in size")
    files = []
    for path, scan in scans.items():
        levels = {v.stored: max(v.colour.to_bytes(3)) if v.colour is not None else v.stored for v in scan.values}
        limit = max(levels.values()) / 2 if scan.lossy or len(levels) > 16 else 0
        files.append(MaskFile(path, {stored: defect if level > limit else 0 for stored, level in levels.items()}))
    return files[0] if len(files) == 1 else index_maps.JoinedMasks(files)


def _inspect_in_threads(samples: Iterable[Sample], by_pixels: bool) -> Iterator[_Inspection]:
    """Decode in threads, a batch at a time, so that memory does not grow with the set."""
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS), "otx-check") as pool:
        for batch in chunks(samples, _BATCH):
            for share in pool.map(lambda share: [_inspect(each, by_pixels) for each in share], chunks(batch, _SHARE)):
                yield from share


def _inspect(sample: Sample, by_pixels: bool) -> _Inspection:
    if sample.clip:  # its format has opened and checked the footage
        video_source = sample.clip.video_source
        return _Inspection(sample, Header(video_source.height, video_source.width), source_digest(sample.clip))
    inspection = _Inspection(sample)
    try:
        if by_pixels:  # which also proves that the file decodes
            inspection.pixel_digest = hash_pixels(FileSource(sample.image))
        inspection.header = read_header(sample.image) if by_pixels else verify_image(sample.image)
        inspection.digest = file_digest(sample.image)
        for mask in filter(None, (sample.mask, *sample.further_masks)):
            inspection.scans[mask] = index_maps.scan_mask(mask, declared=sample.legend is not None)
    except UnreadableImage as failure:
        inspection.failure = UnreadableImage(failure.path, failure.cause)  # without the frames that hold its pixels
    return inspection
