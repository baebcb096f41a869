"""Named validation sets, of which one chooses the model."""

from dataclasses import replace

from otx.api.errors import InputError, nearest_hint
from otx.data import LabelledData
from otx.data.loading import load_validation_data
from otx.experiments.train_config import TrainConfig
from otx.runtime.items import Item

USUAL = "val"


def with_validation_sets(data: LabelledData, config: TrainConfig) -> tuple[LabelledData, dict[str, list[Item]]]:
    """The data with the choosing set as its "val", and the other sets by name."""
    named, skipped = config.validation_set or {}, config.skip_validation or []
    for name in filter(None, (config.select_on, *skipped)):
        if name != USUAL and name not in named:
            raise InputError(f"There is no validation set '{name}'. {nearest_hint(name, [USUAL, *named])}")
    if config.select_on in skipped:
        raise InputError(
            f"The validation set {config.select_on} is skipped, so it cannot choose the model. Select another."
        )
    if not (named or skipped) or any(problem.severity == "error" for problem in data.problems):
        return data, {}
    if USUAL not in data.subsets:
        raise InputError("Self-supervised training has no validation. Leave out the validation sets.")
    data = replace(data, subsets=dict(data.subsets), problems=list(data.problems))
    sets = {USUAL: data.subsets[USUAL]}
    if USUAL in skipped:
        data.subsets["train"] = data.subsets["train"] + sets.pop(USUAL) * data.is_split
    for name in (name for name in named if name not in skipped):
        more = load_validation_data(named[name], data.task, data.schema)
        sets[name] = more.subsets[USUAL]
        data.problems += [replace(problem, file=f"{name}: {problem.file}") for problem in more.problems]
        data.digests = data.digests | more.digests
    data.subsets[USUAL] = sets.pop(config.select_on or next(iter(sets), USUAL), [])
    return data, sets
