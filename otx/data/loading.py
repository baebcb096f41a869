"""Data roots to labelled data: which subsets to read for checking, training and testing."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.checks import matching
from otx.data.checks.accounting import UnexplainedFiles, report_unread_files, report_unused_fields
from otx.data.checks.problems import MALFORMED_ANNOTATION, Findings, Problem
from otx.data.checks.reading import Reader
from otx.data.discovery import Roots, locate_all
from otx.data.files import OTHER_SUBSETS, SUBSETS, subset_named
from otx.data.index_maps import BACKGROUND_NAME, IGNORED_NAME, role_of
from otx.data.labelled import LabelledData
from otx.data.labels import EarlierLabels, check_presumed_good, label_names
from otx.data.records import IGNORE_LABEL, Dataset, Kind, Part, Sample, kind_of
from otx.data.splitting.splits import SplitOptions, split_data
from otx.runtime.inputs import IMAGE_SUFFIXES
from otx.runtime.seen_images import SeenImages

logger = logging.getLogger(__name__)

_NOTHING_SEEN = SeenImages()
_SAMPLES_TO_GUESS_FROM = 1000


def detect_task(roots: Roots) -> TaskType:
    """The task that a dataset's format and annotations suggest. No image is decoded."""
    try:
        dataset = locate_all(roots, None, with_test=False)[0]
    except UnexplainedFiles:
        raise
    except InputError:  # it may hold nothing but a test subset
        dataset = locate_all(roots, None, with_test=True)[0]
    part = min(dataset.parts, key=lambda part: ("train", None, "val", "test").index(part.subset))
    if part.task:
        return part.task
    findings = Findings(dataset.root, [])
    samples: list[Sample] = []
    with findings.parsing(part.path):  # loading reports the faults
        samples += islice(part.read(findings, None).samples, _SAMPLES_TO_GUESS_FROM)
    return _suggest_task(samples, dataset.format.kinds)


def check_data(roots: Roots, task: TaskType | None = None, skip_unlabeled: bool = False) -> LabelledData:
    """Every subset, with all its faults in `problems`. Raises only if the roots hold no dataset for the task."""
    task = task or detect_task(roots)
    datasets = locate_all(roots, kind_of(task), with_test=True)
    plan = _Plan(task, datasets, with_test=True, skip_unlabeled=skip_unlabeled)
    for dataset in datasets:
        own_name = subset_named(dataset.root.name) if len(datasets) > 1 else None
        plan.add(own_name or "train", dataset, plan.training_parts(dataset))
        plan.add("val", dataset, dataset.subset("val"))
        plan.add("test", dataset, dataset.subset("test"))
    return plan.load(by_pixels=False)


def load_training_data(
    train_roots: Roots, val_roots: Roots | None = None, task: TaskType | None = None, *, seed: int = 0
) -> LabelledData:
    """The "train" and "val" subsets for a new model."""
    return split_data(read_training_data(train_roots, val_roots, task), SplitOptions(seed))


def read_training_data(
    train_roots: Roots,
    val_roots: Roots | None = None,
    task: TaskType | None = None,
    *,
    train_ann_files: Roots | None = None,
    val_ann_files: Roots | None = None,
    schema: LabelSchemaEntity | None = None,
    earlier: EarlierLabels | None = None,
    skip_unlabeled: bool = False,
) -> LabelledData:
    """The "train" subset, and "val" if the data has one. With a `schema`, labels are matched to it by name."""
    task = task or (TaskType.DETECTION if train_ann_files else detect_task(train_roots))
    training = locate_all(train_roots, kind_of(task), False, train_ann_files)
    given = val_roots or (train_roots if val_ann_files else None)
    validation = locate_all(given, kind_of(task), False, val_ann_files) if given else []
    plan = _Plan(task, [*training, *validation], with_test=False, skip_unlabeled=skip_unlabeled)
    for dataset in training:
        parts = plan.training_parts(dataset)
        if not parts and not dataset.subset("val"):
            raise InputError(f"{dataset.root} has only a test subset, which training never reads. Give training data.")
        if not parts:
            plan.warn(dataset, "no training subset", "It has no training subset, so its validation subset is used.")
        elif not validation:
            plan.add("val", dataset, dataset.subset("val"))
        plan.add("train", dataset, parts or dataset.subset("val"))
    for dataset in validation:
        parts = dataset.subset("val") or dataset.subset(None)
        if not parts and all(dataset.root != other.root for other in training):
            parts = dataset.subset("train")
        if not parts:
            plan.warn(dataset, "no validation subset", "It has no validation subset; none is taken from it.")
        plan.add("val", dataset, parts)
    return plan.load(schema, earlier)


def load_test_data(
    roots: Roots,
    task: TaskType,
    schema: LabelSchemaEntity,
    *,
    subset: Literal["test", "val"] = "test",
    ann_files: Roots | None = None,
    seen: SeenImages = _NOTHING_SEEN,
    skip_unlabeled: bool = False,
) -> LabelledData:
    """The "test" subset, or a further "val" subset, with labels matched to a model's schema by name.

    If the model has set images aside from its training images, as `seen` tells, those are test images too.
    """
    datasets = locate_all(roots, kind_of(task), subset == "test", ann_files)
    plan = _Plan(task, datasets, subset == "test", skip_unlabeled)
    for dataset in datasets:
        if not (found := [name for name in (subset, "val", None, "train") if name in dataset.subsets]):
            raise InputError(f"{dataset.root} has only a test subset, which training never reads. Give other data.")
        if subset == "test" and seen.set_aside and found[0] == "val":
            plan.add(subset, dataset, plan.training_parts(dataset))
        elif subset == "test" and not seen.set_aside and found[0] in ("val", "train"):
            plan.warn(dataset, "no test subset", f"It has no test subset, so its {found[0]} subset is scored.")
        plan.add(subset, dataset, dataset.subset(found[0]))
    data = plan.load(schema)
    check_presumed_good(data.presumed_good, seen.with_copies(data.subsets[subset]).ids)
    return data


def has_test_subset(roots: Roots) -> bool:
    try:
        datasets = locate_all(roots, None, with_test=True)
    except UnexplainedFiles:  # the task was stated, or the data would not have come this far
        datasets = locate_all(roots, Kind.LABELS, with_test=True)
    return any("test" in dataset.subsets for dataset in datasets)


def _suggest_task(samples: Sequence[Sample], kinds: frozenset[Kind]) -> TaskType:
    shapes = [shape for sample in samples for shape in sample.shapes if shape.label != IGNORE_LABEL]
    if not shapes:
        is_tagged = any(sample.tags for sample in samples) or Kind.BOXES not in kinds
        return TaskType.CLASSIFICATION if Kind.LABELS in kinds and is_tagged else TaskType.DETECTION
    if any(shape.pose and shape.pose.is_labelled.any() for shape in shapes):
        return TaskType.KEYPOINT_DETECTION
    if any(shape.mask is not None and role_of(shape.label) in (BACKGROUND_NAME, IGNORED_NAME) for shape in shapes):
        return TaskType.SEGMENTATION
    outlined = [shape for shape in shapes if shape.mask is not None or len(shape.polygons)]
    if outlined and all(shape.rotated for shape in outlined):
        return TaskType.ROTATED_DETECTION
    return TaskType.INSTANCE_SEGMENTATION if len(outlined) == len(shapes) else TaskType.DETECTION


class _Plan:
    """The parts to read for each subset."""

    def __init__(self, task: TaskType, datasets: Sequence[Dataset], with_test: bool, skip_unlabeled: bool) -> None:
        self.unopened, self.skip_unlabeled = set() if with_test else {"test"}, skip_unlabeled
        self.task, self.first, self.datasets = task, datasets[0], datasets
        self.problems: list[Problem] = []
        self.parts: dict[str, list[tuple[Part, Findings]]] = {subset: [] for subset in SUBSETS}
        roots, accounted = {dataset.root: dataset for dataset in datasets}, set[str]()
        self.findings = {
            root: Findings(root, self.problems, f"{root.name}/" * (len(roots) > 1), accounted) for root in roots
        }
        for dataset in roots.values():
            for part in dataset.absent:
                self.leave_out(dataset, part, "subset without labels", f"The {part.subset} subset has no labels")

    def leave_out(self, dataset: Dataset, part: Part, kind: str, cause: str) -> None:
        """One warning stands for all the files of the part, if it has images."""
        findings, quiet = self.findings[dataset.root], Findings(dataset.root, [])
        with quiet.parsing(part.path):
            for sample in part.read(quiet, self.task).samples:
                quiet.use(sample.image, sample.origin, sample.mask)
        findings.use(part.path, *map(Path, quiet.accounted))
        if images := [file for file in map(Path, quiet.accounted) if file.suffix.lower() in IMAGE_SUFFIXES]:
            findings.warn(part.path, kind, f"{cause}, so images such as {findings.name(min(images))} are left out.")

    def warn(self, dataset: Dataset, kind: str, message: str) -> None:
        self.findings[dataset.root].warn(dataset.root, kind, message)

    def add(self, subset: str, dataset: Dataset, parts: Sequence[Part]) -> None:
        # Where "train.json" and "train - Copy.json" list one image, the original must come first.
        ordered = sorted(parts, key=lambda part: len(part.path.name))
        self.parts[subset] += [(part, self.findings[dataset.root]) for part in ordered]

    def training_parts(self, dataset: Dataset) -> list[Part]:
        unnamed = dataset.subset(None)
        plain = [part for part in unnamed if not any(map(OTHER_SUBSETS.fullmatch, part.path.stem.split("_")))]
        kept = dataset.subset("train") or plain or unnamed
        for part in (part for part in unnamed if part not in kept):  # it may well hold the test images
            self.leave_out(dataset, part, "subset not read", "Its name does not say train, val or test")
        return kept

    def load(
        self, schema: LabelSchemaEntity | None = None, earlier: EarlierLabels | None = None, by_pixels: bool = True
    ) -> LabelledData:
        """`by_pixels` decodes each image in full, so that a copy in another file format is known as one."""
        known = schema or (earlier.schema if earlier else None)
        reader = Reader(self.task, label_names(known) if known else (), self.skip_unlabeled, by_pixels)
        main = self.findings[self.first.root]
        for subset, parts in self.parts.items():
            for part, findings in parts:
                reader.read(subset, part, findings)
        unused = self._account_for_the_rest(reader)
        if by_pixels and not any(problem.severity == "error" for problem in self.problems):
            matching.identify_by_pixels(reader)
        reader.resolve_masks(None if schema is None else label_names(schema))
        new_model = schema is None
        schema = matching.infer_schema(reader, main) if schema is None else schema
        own_names = label_names(schema)
        schema = earlier.merged(schema, self.task) if earlier else schema
        unknown = matching.match_entries(reader, schema)
        if earlier:
            matching.mark_unchecked(reader, schema)
        matching.check_repeats(reader)
        subsets = {subset: [entry.item for entry in entries] for subset, entries in reader.entries.items()}
        data = LabelledData(self.task, self.first.format.name, schema, subsets, self.problems, reader.skipped)
        data.unused, data.unknown, data.presumed_good = unused, unknown, matching.find_presumed_good(reader)
        for subset in subsets:
            findings = self.parts[subset][0][1] if self.parts[subset] else main
            matching.check_coverage(data, reader, subset, findings, new_model, own_names)
        if new_model and reader.kind is Kind.BOXES and reader.tally["outlined"]:
            logger.info("The objects have outlines too, so --task INSTANCE_SEGMENTATION is possible.")
        return data

    def _account_for_the_rest(self, reader: Reader) -> Counter[str]:
        """Report what the readers did not consume. Gives the count of each field that the items lack."""
        read = [part for parts in self.parts.values() for part, _ in parts]
        is_broken = any(problem.kind == MALFORMED_ANNOTATION for problem in self.problems)  # that would be the cause
        for top, dataset in {each.given: each for each in self.datasets if not is_broken}.items():
            own = [part for each in self.datasets if each.given == top for part in each.parts]
            unread = {part.subset for part in own} - {part.subset for part in own if part in read}
            report_unread_files(dataset, unread | self.unopened, self.findings[dataset.root])
        unused = Counter({"outline": reader.tally["outlined"]} if reader.kind in (Kind.BOXES, Kind.KEYPOINTS) else {})
        for findings in self.findings.values():
            report_unused_fields(findings)
            unused += findings.unused
        return +unused
