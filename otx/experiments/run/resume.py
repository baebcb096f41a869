"""Finding a run to resume, and refusing what would make it another run."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from otx.algorithms.preparing import CHECKPOINT_FILE
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared
from otx.api.utils.secrets import redacted
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import JsonObject
from otx.experiments.outputs import PathLike, follow_latest, output_folder
from otx.experiments.remote import is_url
from otx.experiments.run.config import CONFIG_FILES, TrainConfig
from otx.experiments.run.files import REPLACEMENT
from otx.experiments.run.remote_copy import download_run
from otx.experiments.settings import without_version
from otx.experiments.workspace import Workspace
from otx.runtime.model_metadata import ModelMetadata
from otx.training.checkpoints import load_checkpoint
from otx.training.job import RunInfo

logger = logging.getLogger(__name__)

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
    metadata: ModelMetadata | None = None
    notes: RunInfo = field(default_factory=RunInfo)

    @classmethod
    def find(cls, config: TrainConfig, workspace: Workspace | None) -> tuple[TrainConfig, Self | None]:
        """The run to resume, if any. One at a URL is downloaded to the output, which the config then names."""
        if config.resume_from is None:
            return config, None
        if not is_url(config.resume_from):
            return config, cls.at(config.resume_from)
        folder = output_folder(config.output, workspace, "train")
        copy = download_run(config.resume_from, folder, bool(config.force), config)
        return replace(config, output=str(folder)), cls.at(copy)

    @classmethod
    def at(cls, reference: PathLike) -> Self:
        """From a run's folder, its checkpoint, or its weights as in OTX 1.6."""
        path = follow_latest(Path(reference).expanduser())
        if not path.exists():
            raise InputError(f"{path}: does not exist. Give the output folder of the run to resume.")
        path = path.resolve()
        if (path / REPLACEMENT / CONFIG_FILES[0]).is_file():
            logger.info("%s holds an unfinished replacement of its run, which is the one to go on.", path)
            path = path / REPLACEMENT
        folder = path if path.is_dir() else path.parent.parent
        saved = folder / CONFIG_FILES[0]
        is_run = saved.is_file() and (path.is_dir() or path.parent.name in ("models", "checkpoints"))
        if path.is_dir() and not is_run:
            raise InputError(f"{path}: is not a training run, as it has no {CONFIG_FILES[0]}. Give a run's folder.")
        checkpoint = folder / CHECKPOINT_FILE if is_run and (path.is_dir() or path.parent.name == "models") else path
        if not checkpoint.is_file():
            return cls(folder, _read_config(read_settings(saved), saved), None)
        run = load_checkpoint(checkpoint)[1]
        notes, metadata = RunInfo(**run["notes"]), ModelMetadata.from_json(run["card"], checkpoint)
        if is_run:
            return cls(folder, _read_config(read_settings(saved), saved), checkpoint, metadata, notes)
        if not notes.config:
            raise InputError(f"{path}: was written by an embedded task. Resume it with TrainParameters(resume=True).")
        return cls(None, _read_config(notes.config | metadata.parameters, path), checkpoint, metadata, notes)

    def check_same_run(self, config: TrainConfig, template: ModelTemplate) -> None:
        if self.metadata is None:
            return
        if template.model_template_id != self.metadata.template_id:
            raise InputError(
                f"{self.checkpoint}: a resumed run cannot change template. It goes on with {self.metadata.template_id}."
            )
        before = declared(self.config.settings(template))
        fixed = ("seed", "load_weights", "teacher", "test_fraction")
        changed = [name for name in fixed if redacted(str(getattr(config, name))) != str(getattr(self.config, name))]
        changed += [
            name
            for name, leaf in declared(config.settings(template)).items()
            if leaf.value != before[name].value
            and (leaf.affects == "ARCHITECTURE" or name.startswith(_FIXED) or not name.startswith(_CHANGEABLE))
        ]
        if changed:
            raise InputError(
                f"{self.checkpoint}: a resumed run cannot change {', '.join(changed)}, on which the epochs so far "
                "depend. Leave that out, or start a new run with --load-weights."
            )

    def check_same_data(self, fingerprint: str) -> None:
        if self.notes.data not in ("", fingerprint):
            raise InputError(
                f"{self.checkpoint}: the images or their labels have changed since this run began. "
                "Put the data back as it was, or start a new run with --load-weights."
            )


def _read_config(entries: JsonObject, path: Path) -> TrainConfig:
    """A run of version 1 goes on with the split that it began with."""
    version, config = without_version(entries, path)[0], TrainConfig.from_entries(entries, path)
    config = replace(config, layers=[replace(config.layers[0], is_resumed=True), *config.layers[1:]])
    return replace(config, split_version=1) if version == 1 else config
