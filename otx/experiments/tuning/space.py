"""What a search may change, around the template's defaults or from an hpo_config.yaml in the layout of OTX 1.6."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from otx.algorithms.latency import INPUT_SCALE
from otx.api.errors import InputError, choices_hint, nearest_hint
from otx.api.parameters import Declaration, declared
from otx.api.utils.values import as_option, as_type, check_keys, naming, read_fields
from otx.experiments.run.config import TrainConfig
from otx.experiments.settings import read_versioned
from otx.experiments.tuning.training import LARGER_INPUT, SEARCH_FILE, SPACE_FILE, Training, read_stage
from otx.runtime.geometry.input_sizes import AUTOMATIC
from otx.training.job import Job

logger = logging.getLogger(__name__)

_LOOP = "learning_parameters."
_KINDS = ("uniform", "quniform", "loguniform", "qloguniform", "choice")
_ENTRY_KEYS = ("param_type", "range", "min", "max", "step", "log_base", "choice_list")
_WITHOUT_EFFECT = {"search_algorithm": ("asha", "smbo"), "early_stop": ("None", "median_stop")}  # it always prunes
_SETTINGS = ("metric", "mode", "minimum_resource", "maximum_resource", "max_trials", "hang_timeout")
_POSITIVE = {"low": 1}
_OLD_METRICS = {"mdice": "dice", "image_f1score": "image_f1"}
# A default range runs from the template's value divided by this factor to that value times it.
_REACH, _REACH_OF = 4.0, {INPUT_SCALE: LARGER_INPUT, f"{_LOOP}batch_size": 2.0}


@dataclass(frozen=True)
class Range:
    distribution: BaseDistribution
    step: float = 0  # to round to, which Optuna cannot do on a log scale

    def value(self, drawn: Any) -> Any:
        if not (self.step and isinstance(self.distribution, FloatDistribution | IntDistribution)):
            return drawn
        rounded = float(f"{round(drawn / self.step) * self.step:.12g}")
        return type(drawn)(min(max(rounded, self.distribution.low), self.distribution.high))

    def holds(self, value: object) -> bool:
        if isinstance(self.distribution, CategoricalDistribution):
            return value in self.distribution.choices
        return self.distribution._contains(value)


@dataclass(frozen=True)
class SearchSpace:
    ranges: dict[str, Range]
    source: str = "the template's ranges"
    metric: str | None = None  # None for the score that chooses the task's models
    monitored: Callable[[Mapping[str, float]], float] = lambda metrics: next(iter(metrics.values()))
    mode: Literal["max", "min"] = "max"
    minimum_resource: int = field(default=1, metadata=_POSITIVE)  # the first epoch after which a trial may be pruned
    maximum_resource: int | None = field(default=None, metadata=_POSITIVE)  # the most epochs of a trial
    max_trials: int = field(default=200, metadata=_POSITIVE)
    hang_timeout: float = field(default=600, metadata=_POSITIVE)
    candidates: Sequence[dict[str, object]] = ()  # other input sizes and templates, which are tried at full length
    stated: Mapping[str, object] = field(default_factory=dict)  # the user's values, for another template

    @classmethod
    def of(cls, job: Job, training: Training, path: Path | None, config: TrainConfig | None = None) -> Self:
        """The space that the file at `path` states; where it states none, the template's."""
        entries = read_versioned(path) if path else {}
        check_keys(entries, ("hp_space", *_SETTINGS, *_WITHOUT_EFFECT), str(path))
        for key in entries.keys() & _WITHOUT_EFFECT.keys():
            with naming(f"In {path}, {key}"):
                as_option(_WITHOUT_EFFECT[key], entries[key])
            logger.warning("In %s, %s of OTX 1.6 has no effect here.", SPACE_FILE, key)
        stated = read_fields(cls, {key: entries.get(key) for key in _SETTINGS}, lambda key: f"In {path}, {key}")
        if "hp_space" in entries:
            ranges = _read_ranges(entries["hp_space"] or {}, declared(training.settings), f"In {path}, hp_space")
        else:
            ranges = _choose_ranges(job, training)
        if not ranges:
            place = f"In {path}, hp_space" if "hp_space" in entries else "For this model, the search space"
            raise InputError(f"{place} is empty. List a parameter and its range under hp_space in {SPACE_FILE}.")
        if config and config.hpo_candidates is not None and "hp_space" not in entries:
            stated |= {"candidates": config.hpo_candidates, "stated": config.hpo_stated or {}}
        elif INPUT_SCALE in ranges and isinstance(scales := ranges[INPUT_SCALE].distribution, IntDistribution):
            stated["candidates"] = [{INPUT_SCALE: scales.high}]  # of all parameters, the input's size matters most
        return cls(ranges, str(path or cls.source), monitored=job.pipeline.evaluator().monitored, **stated)

    def score(self, metrics: Mapping[str, float]) -> float:
        if self.metric is None:
            return self.monitored(metrics)
        by_name, wanted = {name.casefold(): value for name, value in metrics.items()}, self.metric.casefold()
        for name in (wanted, _OLD_METRICS.get(wanted)):
            if name in by_name:
                return by_name[name]
        raise InputError(f"In {self.source}, metric '{self.metric}' is not one of {', '.join(metrics)}.")

    def merit(self, score: float) -> float:
        """Higher is better."""
        return score if self.mode == "max" else -score


def _choose_ranges(job: Job, training: Training) -> dict[str, Range]:
    defaults = declared(training.environment.model_template.default_settings())
    ranges = {}
    for name in _list_searched(training) or _list_searchable(job, training):
        leaf = defaults[name]
        if leaf.options or leaf.type is bool:
            ranges[name] = Range(CategoricalDistribution(leaf.options or (False, True)))
        elif leaf.low is not None and leaf.high is not None:
            ranges[name] = _span_default(leaf, leaf.low, leaf.high, _REACH_OF.get(name, _REACH))
    return ranges


def _list_searched(training: Training) -> list[str]:
    """A study that is resumed goes on with its own parameters."""
    trials = read_stage(training.folder / SEARCH_FILE).get("trials")
    return [name for name in trials[0]["params"] if name in declared(training.settings)] if trials else []


def _list_searchable(job: Job, training: Training) -> list[str]:
    """Of the parameters that are marked for a search, those that this run would use."""
    settings, learner = training.settings, job.build()
    names = [name for name, leaf in declared(settings).items() if leaf.hpo]
    head_epochs = bool(learner.backbone is not None and job.settings.head_steps) * (2 if job.unlabeled else 1)
    has_gradients = any(weight.requires_grad for weight in learner.parameters())
    if not has_gradients or job.settings.num_iters <= head_epochs or (job.remembered and head_epochs):
        names = [name for name in names if not name.startswith(_LOOP)] + [f"{_LOOP}head_learning_rate"] * has_gradients
    if settings.learning_parameters.input_size not in AUTOMATIC or training.environment.model is not None:
        names = [name for name in names if name != INPUT_SCALE]  # the size is stated, or the starting model's
    return names


def _span_default(leaf: Declaration, least: float, most: float, reach: float) -> Range:
    if leaf.value <= 0:  # no factor leads away from it
        return Range(_make_distribution(leaf, least, most, log=False))
    low, high = max(least, leaf.value / reach), min(most, leaf.value * reach)
    if leaf.type is int:
        low, high = max(1, round(low)), round(high)
    return Range(_make_distribution(leaf, low, high, log=True))


def _make_distribution(leaf: Declaration, low: object, high: object, log: bool) -> BaseDistribution:
    return (IntDistribution if leaf.type is int else FloatDistribution)(low, high, log=log)


def _read_ranges(entries: object, known: Mapping[str, Declaration], where: str) -> dict[str, Range]:
    if not isinstance(entries, dict):
        raise InputError(f"{where} must map dotted parameter names to their param_type and range.")
    ranges = {}
    for name, entry in entries.items():
        if name not in known:
            hint = nearest_hint(name, known) or "`params --help` lists them."
            raise InputError(f"{where} names '{name}', which is no parameter. {hint}")
        today = known[name].stands_for or name
        with naming(f"{where}.{name}"):
            if known[today].unused or today in ranges:
                raise ValueError("is given twice." if today in ranges else "has no effect here. Leave it out.")
            ranges[today] = _read_range(entry, known[today])
    return ranges


def _read_range(entry: object, leaf: Declaration) -> Range:
    if not isinstance(entry, dict) or "param_type" not in entry:
        raise ValueError("needs a param_type and a range.")
    if unknown := [key for key in entry if key not in _ENTRY_KEYS]:
        raise ValueError(f"has the unknown key '{unknown[0]}'. {choices_hint(unknown[0], _ENTRY_KEYS)}")
    kind = as_option(_KINDS, entry["param_type"])
    named = entry.get("choice_list") if kind == "choice" else [entry[k] for k in ("min", "max", "step") if k in entry]
    values = entry.get("range", named)
    if kind == "choice":
        if not (isinstance(values, list) and values):
            raise ValueError("needs a list of at least one choice.")
        return Range(CategoricalDistribution(list(dict.fromkeys(map(leaf.converted, values)))))
    log, stepped = "log" in kind, kind.startswith("q")
    if leaf.type not in (int, float):
        raise ValueError("is not a number, so its param_type must be choice.")
    if not (isinstance(values, list) and 2 + stepped <= len(values) <= 2 + stepped + log):
        raise ValueError(f"needs the range [min, max{', step' * stepped}].")
    low, high = map(leaf.converted, values[:2])
    if "log_base" in entry or len(values) > 2 + stepped:
        logger.warning("In %s, the base of a log scale has no effect here.", SPACE_FILE)
    step = as_type(leaf.type, values[2]) if stepped else 0
    if low >= high or (log and low <= 0) or (stepped and step <= 0):
        raise ValueError(f"has the empty range {values}. Keep min below max, and a step or a log scale above 0.")
    return Range(_make_distribution(leaf, low, high, log), step)
