"""A run's data: read, checked and divided, with named validation sets of which one chooses the model."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from otx.algorithms.common import adapted_backbones
from otx.algorithms.model_files import FileModel
from otx.algorithms.parameters import TaskParameters
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, choices_hint
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.data.adapter import DatasetAdapter
from otx.data.digests import file_digest
from otx.data.index_maps import JoinedMasks, MaskFile
from otx.data.labelled import LabelledData
from otx.data.labels import EarlierLabels
from otx.data.loading import has_test_subset, load_test_data, read_training_data
from otx.data.splitting.migration import seen_in_training_data, split_data_v1
from otx.data.splitting.splits import SplitOptions, remove_overlap, split_data, split_feedback
from otx.data.unlabeled import load_unlabeled, without_held_out
from otx.experiments.models import StoredFiles, read_model
from otx.experiments.run.config import TrainConfig
from otx.experiments.run.resume import EarlierRun
from otx.runtime.items import Item
from otx.runtime.kinds import BOXES, MASKS, OBJECT_KINDS
from otx.runtime.seen_images import SeenImages
from otx.training.devices import Devices

USUAL = "val"


def get_dataset_adapter(
    config: TrainConfig, template: ModelTemplate, start: FileModel | None, earlier: EarlierRun | None
) -> DatasetAdapter:
    """The data, checked and divided. Faults in it are raised here."""
    settings, task = config.settings(template), template.task_type
    if adapted_backbones.is_self_supervised(settings):
        folders = [*(config.train_data_roots or ()), *(config.unlabeled_data_roots or ())]
        data = load_unlabeled(folders, config.unlabeled_file_list, task)
        data, seen = replace(data, subsets={"train": data.subsets["unlabeled"]}), SeenImages()
    else:
        data = read_training_data(
            config.train_data_roots or (),
            config.val_data_roots,
            task,
            train_ann_files=config.train_ann_files,
            val_ann_files=config.val_ann_files,
            earlier=_find_earlier_labels(config, settings, start, earlier),
            skip_unlabeled=bool(config.skip_unlabeled_images),
        )
        if _is_feedback(config, settings, start):
            seen = start.seen if start else _collect_seen(config, data, start, earlier)
            data = split_feedback(data, seen, config.test_fraction or 0)
        else:
            if data.has_errors:
                data.raise_or_warn()
            seen = _collect_seen(config, data, start, earlier)
            data = _with_unlabeled(config, _split(config, data, seen))
    data, other_val = with_validation_sets(data, config, seen)
    data.raise_or_warn()
    if "unlabeled" in data.subsets and config.validation_set:
        held_out = [item for items in (data.subsets[USUAL], *other_val.values()) for item in items]
        data.subsets["unlabeled"] = without_held_out(data.subsets["unlabeled"], held_out)
    return DatasetAdapter(data, seen, other_val)


def check_splits(config: TrainConfig, data: LabelledData) -> None:
    if config.group_by and not (data.is_split or config.test_fraction or config.cross_validation):
        raise InputError(
            "--group-by has no effect, since no images are split off for validation. "
            "Leave it out, or give data of several groups that has no validation subset."
        )


def _is_feedback(config: TrainConfig, settings: TaskParameters, start: FileModel | None) -> bool:
    if not getattr(settings, "takes_feedback", False) or config.split_version == 1:
        return False
    # A resumed run has no `start`, and a backbone has no labels.
    return bool(start.configuration.label_schema.get_groups() if start else config.load_weights)


def _collect_seen(
    config: TrainConfig, data: LabelledData, start: FileModel | None, earlier: EarlierRun | None
) -> SeenImages:
    if earlier and earlier.checkpoint:
        return SeenImages.from_json(earlier.notes.seen_before)
    # What a teacher learned reaches its student, so it cannot validate or test that either.
    teacher = read_model(StoredFiles.at(config.teacher), None, devices=Devices()) if config.teacher else None
    seen = SeenImages()
    for model in (start, teacher):
        if model and model.configuration.label_schema.get_groups():  # a backbone has learned no labels
            seen |= seen_in_training_data(model.loaded, data) if model.loaded else model.seen
    return replace(seen, set_aside=frozenset()) if config.test_fraction == 0 else seen


def _split(config: TrainConfig, data: LabelledData, seen: SeenImages) -> LabelledData:
    seed, validates = config.seed or 0, USUAL not in (config.skip_validation or ())
    if config.split_version == 1:
        data = split_data_v1(data, seed)
        if data.is_split and not validates:
            data.subsets["train"] += data.subsets[USUAL]
        return data
    if config.test_fraction and has_test_subset(config.train_data_roots or ()):
        raise InputError("The data has a test subset already. Leave out --test-fraction.")
    return split_data(data, SplitOptions(seed, seen, config.group_by, config.test_fraction or 0, validates))


def _with_unlabeled(config: TrainConfig, data: LabelledData) -> LabelledData:
    if not config.has_unlabeled:
        return data
    roots = [*(config.train_data_roots or ()), *(config.val_data_roots or ())]
    more = load_unlabeled(config.unlabeled_data_roots, config.unlabeled_file_list, data.task, data, roots)
    return replace(
        data,
        subsets=data.subsets | more.subsets,
        skipped=data.skipped | more.skipped,
        problems=data.problems + more.problems,
    )


def _find_earlier_labels(
    config: TrainConfig, settings: TaskParameters, start: FileModel | None, earlier: EarlierRun | None
) -> EarlierLabels | None:
    keep = getattr(getattr(settings, "algo_backend", None), "keep_old_classes", None)
    if not (keep and config.load_weights):
        return None
    if start:
        schema = start.configuration.label_schema
    else:  # a resumed run has the labels that it began with, whichever way they were chosen
        assert earlier is not None and earlier.metadata is not None
        schema, keep = LabelSchemaMapper.backward(earlier.metadata.label_schema), "Always"
    return EarlierLabels(schema, keep) if schema.get_groups() else None


def with_validation_sets(
    data: LabelledData, config: TrainConfig, seen: SeenImages
) -> tuple[LabelledData, dict[str, list[Item]]]:
    """The data with the choosing set as its "val", and the other sets by name."""
    named, skipped = config.validation_set or {}, config.skip_validation or []
    for name in filter(None, (config.select_on, *skipped)):
        if name != USUAL and name not in named:
            raise InputError(f"There is no validation set '{name}'. {choices_hint(name, [USUAL, *named])}")
    if config.select_on in skipped:
        raise InputError(
            f"The validation set {config.select_on} is skipped, so it cannot choose the model. Select another."
        )
    if not (named or skipped) or data.has_errors:
        return data, {}
    if USUAL not in data.subsets:
        raise InputError("Self-supervised training has no validation. Leave out the validation sets.")
    data = replace(data, subsets=dict(data.subsets), problems=list(data.problems))
    sets = {} if USUAL in skipped else {USUAL: data.subsets[USUAL]}
    for name in (name for name in named if name not in skipped):
        more = load_test_data(
            named[name], data.task, data.schema, subset="val", skip_unlabeled=bool(config.skip_unlabeled_images)
        )
        sets[name] = more.subsets[USUAL]
        data.problems += [replace(problem, file=f"{name}: {problem.file}") for problem in more.problems]
        if config.split_version != 1:
            data.subsets["train"], sets[name] = remove_overlap(data.subsets["train"], sets[name], seen)
        if more.subsets[USUAL] and not sets[name]:
            raise InputError(f"The validation set {name} holds only images that the model learns. Give other images.")
    data.subsets[USUAL] = sets.pop(config.select_on or next(iter(sets), USUAL), [])
    return data, sets


def fingerprint_data(*subsets: Iterable[Item]) -> str:
    """Of the file names, sizes and annotations, but not of where the dataset lies."""
    digest = hashlib.sha256()
    for number, items in enumerate(subsets):
        for item in items:
            digest.update(f"{number} {Path(item.name).name} {item.width} {item.height}".encode(errors="replace"))
            digest.update(b"" if item.frame is None else b"%d" % item.frame)
            digest.update(item.truth.fingerprint(["labels", "boxes", "keypoints"]))
    return digest.hexdigest()


def fingerprint_content(data: LabelledData, of_annotations: str) -> str:
    """Adds the class names, and the content of the images and masks, to the fingerprint that a resume checks."""
    digest = hashlib.sha256(json.dumps([of_annotations, data.report()["labels"]]).encode())
    for item in (item for name in ("train", "val") for item in data.subsets.get(name, ())):
        video_source = getattr(item.source, "video_source", None)
        digest.update(video_source.digest if video_source else item.digest)
        for mask in item.index_map.files if isinstance(item.index_map, JoinedMasks) else [item.index_map]:
            digest.update(file_digest(mask.path) if isinstance(mask, MaskFile) else b"")
        digest.update(repr([item.truth.masks, getattr(item.index_map, "regions", None)]).encode())
        digest.update(item.truth.fingerprint(kind.column for kind in OBJECT_KINDS if kind not in (BOXES, MASKS)))
    return digest.hexdigest()
