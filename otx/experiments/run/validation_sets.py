"""Named validation sets, of which one chooses the model."""

from dataclasses import replace

from otx.api.errors import InputError, choices_hint
from otx.data.labelled import LabelledData
from otx.data.loading import load_validation_data
from otx.data.splitting.splits import remove_overlap
from otx.experiments.run.config import TrainConfig
from otx.runtime.items import Item
from otx.runtime.seen_images import SeenImages

USUAL = "val"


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
    sets = {USUAL: data.subsets[USUAL]}
    if USUAL in skipped:
        del sets[USUAL]
    for name in (name for name in named if name not in skipped):
        more = load_validation_data(
            named[name], data.task, data.schema, skip_unlabeled=bool(config.skip_unlabeled_images)
        )
        sets[name] = more.subsets[USUAL]
        data.problems += [replace(problem, file=f"{name}: {problem.file}") for problem in more.problems]
        if config.split_version != 1:
            data.subsets["train"], sets[name] = _apart(name, data.subsets["train"], sets[name], seen)
    data.subsets[USUAL] = sets.pop(config.select_on or next(iter(sets), USUAL), [])
    return data, sets


def _apart(name: str, train: list[Item], val: list[Item], seen: SeenImages) -> tuple[list[Item], list[Item]]:
    train, kept = remove_overlap(train, val, seen)
    if val and not kept:
        raise InputError(f"The validation set {name} holds only images that the model learns. Give other images.")
    return train, kept
