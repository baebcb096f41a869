"""Finding a run to resume, and refusing what would make it another run."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared
from otx.api.utils.secrets import redacted
from otx.experiments.outputs import PathLike
from otx.experiments.train_config import CONFIG_FILES, TrainConfig
from otx.runtime.card import ModelCard
from otx.runtime.items import Item
from otx.training.storage import load_checkpoint

_FIXED = ("learning_parameters.head_", "learning_parameters.val_fraction")
_CHANGEABLE = (
    "learning_parameters.",
    "augmentation.",
    "algo_backend.mem_cache_size",
    "algo_backend.enable_noisy_label_detection",
)


@dataclass(frozen=True)
class EarlierRun:
    folder: Path | None  # None for a checkpoint that was copied out of its run
    config: TrainConfig
    checkpoint: Path | None  # None if the run ended before its first one
    data_fingerprint: str | None = None
    card: ModelCard | None = None
    scores_before: dict[str, float] = field(default_factory=dict)  # of the model that the run started from

    @classmethod
    def at(cls, reference: PathLike) -> Self:
        """From a run's folder, its checkpoint, or its weights as in OTX 1.6."""
        path = Path(reference).expanduser()
        if not path.exists():
            raise InputError(f"{path}: does not exist. Give the output folder of the run to resume.")
        path = path.resolve()
        folder = path if path.is_dir() else path.parent.parent
        is_run = (folder / CONFIG_FILES[0]).is_file() and (
            path.is_dir() or path.parent.name in ("models", "checkpoints")
        )
        if path.is_dir() and not is_run:
            raise InputError(f"{path}: is not a training run, as it has no {CONFIG_FILES[0]}. Give a run's folder.")
        checkpoint = folder / CHECKPOINT_FILE if is_run and (path.is_dir() or path.parent.name == "models") else path
        if not checkpoint.is_file():
            return cls(folder, TrainConfig.read(folder / CONFIG_FILES[0]), None)
        run = load_checkpoint(checkpoint)[1]
        notes, card = run["notes"], ModelCard.from_json(run["card"], checkpoint)
        before = notes.get("scores_before", {})
        if is_run:
            return cls(folder, TrainConfig.read(folder / CONFIG_FILES[0]), checkpoint, notes.get("data"), card, before)
        if "config" not in notes:
            raise InputError(f"{path}: was written by an embedded task. Resume it with TrainParameters(resume=True).")
        entries = {key: value for key, value in notes["config"].items() if key != "format_version"}
        return cls(None, TrainConfig.from_entries(entries, path), checkpoint, notes["data"], card, before)

    def check_same_run(self, config: TrainConfig, template: ModelTemplate, settings: Any) -> None:
        if self.card is None:
            return
        if template.model_template_id != self.card.template_id:
            raise InputError(
                f"{self.checkpoint}: a resumed run cannot change template. It goes on with {self.card.template_id}."
            )
        before = declared(self.config.settings(template.default_settings()))
        fixed = ("seed", "load_weights")
        changed = [name for name in fixed if redacted(str(getattr(config, name))) != str(getattr(self.config, name))]
        changed += [
            name
            for name, leaf in declared(settings).items()
            if leaf.value != before[name].value
            and (leaf.affects == "ARCHITECTURE" or name.startswith(_FIXED) or not name.startswith(_CHANGEABLE))
        ]
        if changed:
            raise InputError(
                f"{self.checkpoint}: a resumed run cannot change {', '.join(changed)}, on which the epochs so far "
                "depend. Leave that out, or start a new run with --load-weights."
            )

    def check_same_data(self, fingerprint: str) -> None:
        if self.data_fingerprint not in (None, fingerprint):
            raise InputError(
                f"{self.checkpoint}: the images or their labels have changed since this run began. "
                "Put the data back as it was, or start a new run with --load-weights."
            )


def data_fingerprint(*subsets: Iterable[Item]) -> str:
    """Of the file names, sizes and annotations, but not of where the dataset lies."""
    digest = hashlib.sha256()
    for number, items in enumerate(subsets):
        for item in items:
            digest.update(f"{number} {Path(item.name).name} {item.width} {item.height}".encode(errors="replace"))
            digest.update(b"" if item.frame is None else b"%d" % item.frame)
            for column in (item.truth.labels, item.truth.boxes):
                digest.update(b"" if column is None else column.tobytes())
    return digest.hexdigest()
