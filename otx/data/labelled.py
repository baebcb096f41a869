"""A dataset after loading: its items, labels and faults."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError, nearest_hint
from otx.data.checks.problems import Problem
from otx.data.labels import label_names
from otx.runtime.items import Item

logger = logging.getLogger(__name__)

_WARNINGS_SHOWN = 3
_ERRORS_SHOWN = 200


@dataclass
class LabelledData:
    task: TaskType
    format: str
    schema: LabelSchemaEntity
    subsets: dict[str, list[Item]]  # by "train", "val" and "test"; labels index `schema.get_labels(False)`
    problems: list[Problem] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)  # unreadable images in each subset
    is_split: bool = False  # whether "val" was taken out of the training images
    unused: Counter[str] = field(default_factory=Counter)  # how often the files hold each field that the items lack
    unknown: dict[str, Counter[str]] = field(default_factory=dict)  # by subset, the classes that the schema lacks
    presumed_good: dict[str, frozenset[bytes]] = field(default_factory=dict)  # image ids, by folders without a verdict

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)

    def counts(self, subset: str) -> dict[str, int]:
        """Objects of each class, or images for whole-image labels and semantic masks. Crowds do not count."""
        names = label_names(self.schema)
        labels = [item.truth.without_crowds().labels for item in self.subsets[subset]]
        counts = np.bincount(np.concatenate([np.zeros(0, np.int64), *labels]), minlength=len(names))
        return dict(zip(names, counts.tolist(), strict=True))

    def report(self) -> dict[str, Any]:
        """The content of check.json."""
        return {
            "format_version": 1,
            "task": self.task.name,
            "format": self.format,
            "labels": label_names(self.schema),
            "subsets": {
                name: {"images": len(items), "labels": self.counts(name)} for name, items in self.subsets.items()
            },
            "problems": list(map(asdict, self.problems)),
        }

    def check_known_classes(self, subset: str, others: Collection[str] = ()) -> None:
        """Scores that pass over a class look too good. Classes among `others` may be left out."""
        for name, count in self.unknown.get(subset, Counter()).most_common():
            if name not in others:
                hint = nearest_hint(name, label_names(self.schema)) or "Correct the name."
                raise InputError(
                    f"The {subset} data has {count} examples of '{name}', which is not a class of the model. {hint} "
                    "To score without them, add --skip-unknown-classes."
                )

    def raise_or_warn(self) -> None:
        """Raise one InputError for all errors; with none, log one warning for each kind of problem."""
        if errors := self._summarize("error", _ERRORS_SHOWN):
            raise InputError("\n".join(["The data cannot be used.", *errors]))
        for warning in self._summarize("warning", _WARNINGS_SHOWN):
            logger.warning("%s", warning)

    def _summarize(self, severity: str, shown: int) -> list[str]:
        """A paragraph for each kind of problem."""
        by_kind, paragraphs = defaultdict(list), []
        for problem in self.problems:
            if problem.severity == severity:
                by_kind[problem.kind].append(f"{problem.file}: {problem.message}")
        for kind, lines in by_kind.items():
            rest = [f"and {len(lines) - shown} more, which `otx check` lists in check.json."] if lines[shown:] else []
            paragraphs.append("\n  ".join([f"{kind[0].upper()}{kind[1:]} ({len(lines)}):", *lines[:shown], *rest]))
        return paragraphs
