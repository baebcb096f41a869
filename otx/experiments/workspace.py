"""A folder that remembers a template, parameters and data, so that commands run in it need no flags."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Self

import yaml

from otx.api.entities.model_template import ModelTemplate, parse_model_template
from otx.api.errors import InputError
from otx.api.parameters import Dataclass, declared
from otx.api.plugins import add_code_directory
from otx.api.templates import TEMPLATE_FILE, find_code_beside
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import check_keys
from otx.experiments.outputs import LATEST, OUTPUTS, PathLike, follow_latest, output_folder
from otx.experiments.run.config import STATED, TrainConfig
from otx.experiments.settings import FORMAT_VERSION, absolute_paths, read_versioned
from otx.runtime.files import write_bytes
from otx.runtime.output import Output

CONFIGURATION_FILE, DATA_FILE = "configuration.yaml", "data.yaml"
FILES = (TEMPLATE_FILE, CONFIGURATION_FILE, DATA_FILE)
_STATED_COMMENT = "# A value that equals its default overrules a trained model only if this list names it.\n"
_DATA_KEYS = {
    **dict.fromkeys(("train", "val", "test"), ("data-roots", "ann-files")),
    "unlabeled": ("data-roots", "file-list"),
}

DataPaths = dict[str, list[str]]  # by argument name, such as train_data_roots


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @classmethod
    def find(cls, folder: PathLike | None) -> Self | None:
        """The workspace that was named, which must exist; else the current folder, if it is one."""
        path = Path(folder or ".").expanduser()
        if is_workspace(path):
            return cls(path)
        if folder is not None:
            raise InputError(
                f"{path}: is not a workspace, as it has no {TEMPLATE_FILE} and {DATA_FILE}. Run `otx build`."
            )
        return None

    @classmethod
    def for_training(cls, folder: PathLike | None) -> Self | None:
        """None also for one that is named but still to make."""
        return None if folder and not is_workspace(Path(folder).expanduser()) else cls.find(folder)

    @classmethod
    def create(
        cls,
        folder: Path,
        template: ModelTemplate,
        config: TrainConfig,
        data: DataPaths,
        run: Mapping[str, object] | None = None,
        force: bool = False,
    ) -> Self:
        """`run` holds options such as the seed, which configuration.yaml keeps beside the config's parameters."""
        settings, stated = config.settings(template), config.stated(template)
        if code := config.extra_code_directory or find_code_beside(template):  # the template's copy is not beside it
            run = {"extra_code_directory": str(code), **(run or {})}
        subsets = {
            subset: {key: _one_or_many(data.get(_argument(subset, key))) for key in keys}
            for subset, keys in _DATA_KEYS.items()
        }
        entries = read_settings(template.model_template_path)
        if template.hyper_parameters.base_path:
            base = Path(template.model_template_path).parent / template.hyper_parameters.base_path
            entries["hyper_parameters"]["base_path"] = str(base)
        texts = {
            TEMPLATE_FILE: f"# The values in {CONFIGURATION_FILE} override those here.\n{_dump_yaml(entries)}",
            CONFIGURATION_FILE: _dump_yaml({"format_version": FORMAT_VERSION, **(run or {})})
            + _STATED_COMMENT
            + _dump_yaml({STATED: sorted(stated)})
            + _dump_with_comments(settings),
            DATA_FILE: _dump_yaml({"format_version": FORMAT_VERSION, "data": subsets}),
        }
        with workspace_output(folder, force) as output:
            for name, text in texts.items():
                write_bytes(output.path(name), text.encode())
        return cls(folder)

    @cached_property
    def template(self) -> ModelTemplate:
        if code := self.configuration().extra_code_directory:
            add_code_directory(code)
        return parse_model_template(self.folder / TEMPLATE_FILE)

    @cached_property
    def data(self) -> DataPaths:
        return read_data_file(self.folder / DATA_FILE)

    def configuration(self) -> TrainConfig:
        path = self.folder / CONFIGURATION_FILE
        return TrainConfig.read(path) if path.is_file() else TrainConfig()

    def latest_model(self) -> Path:
        link = follow_latest(self.folder / OUTPUTS / LATEST)
        if not link.exists():
            raise InputError(
                f"{self.folder.absolute()}: has no trained model yet. Run `otx train`, or give --load-weights."
            )
        return link

    def mark_latest(self, run: Path) -> None:
        link = self.folder / OUTPUTS / LATEST
        link.parent.mkdir(exist_ok=True)
        fresh, target, outputs = link.with_name(f".{LATEST}.{os.getpid()}"), run.resolve(), link.parent.resolve()
        if target == outputs / LATEST:
            return
        if link.is_dir() and not link.is_symlink():  # a copy of the workspace has made the link a run of its own
            link.rename(output_folder(None, self, "train"))
        if target.drive == outputs.drive:
            target = Path(os.path.relpath(target, outputs))
        try:
            fresh.symlink_to(target, target_is_directory=True)
            fresh.replace(link)
        except OSError:  # such as on Windows, a FAT card or a network share
            for path in filter(Path.is_symlink, (fresh, link)):
                path.unlink()
            write_bytes(link, os.fsencode(target.as_posix()))


def is_workspace(folder: Path) -> bool:
    return (folder / TEMPLATE_FILE).is_file() and (folder / DATA_FILE).is_file()


def workspace_output(folder: Path, force: bool) -> Output:
    return Output(folder, "build", force, FILES)


def choose_workspace_folder(template: ModelTemplate, data: DataPaths) -> Path:
    """A workspace's place, for a run that has none: an earlier one if it has the same template and data."""
    stem = default_folder(template)

    def suits(folder: Path) -> bool:
        if not is_workspace(folder):
            return not folder.exists()
        earlier = Workspace(folder)
        return (earlier.data, earlier.template.model_template_id) == (data, template.model_template_id)

    return next(filter(suits, (Path(f"{stem}-{number}") if number > 1 else stem for number in count(1))))


def default_folder(template: ModelTemplate) -> Path:
    return Path(f"otx-workspace-{template.task_type}")


def read_data_file(path: PathLike) -> DataPaths:
    """The paths in a data.yaml. Relative ones start at its folder."""
    path = Path(path)
    paths = {}
    check_keys(content := read_versioned(path), ("data",), f"In {path}, the file")
    check_keys(subsets := content.get("data") or {}, _DATA_KEYS, f"In {path}, data")
    for subset, entries in subsets.items():
        if isinstance(entries := entries or {}, dict):
            entries = {key.replace("_", "-"): value for key, value in entries.items()}
        check_keys(entries, _DATA_KEYS[subset], f"In {path}, data.{subset}")
        for key, value in entries.items():
            if value:
                paths[_argument(subset, key)] = absolute_paths(value, path.parent, f"In {path}, data.{subset}.{key}")
    return paths


def data_paths(given: Mapping[str, object], data: PathLike | None, workspace: Workspace | None) -> DataPaths:
    """Each subset's paths from the arguments, else from the `data` file, else from the workspace."""
    stated = {name: absolute_paths(value, Path(), name) for name, value in given.items() if value is not None}
    stored = read_data_file(data) if data else workspace.data if workspace else {}
    # Annotation files belong to the root that they were stored with.
    replaced = {name.removesuffix("data_roots") + "ann_files" for name in stated if name.endswith("data_roots")}
    return {name: paths for name, paths in stored.items() if name not in replaced} | stated


def _argument(subset: str, key: str) -> str:
    return f"{subset}_{key.replace('-', '_')}"


def _one_or_many(paths: list[str] | None) -> str | list[str] | None:
    return paths[0] if paths and len(paths) == 1 else paths


def _dump_yaml(content: object) -> str:
    return yaml.safe_dump(json.loads(json.dumps(content)), sort_keys=False, allow_unicode=True)


def _dump_with_comments(settings: Dataclass) -> str:
    lines, open_groups = [], list[str]()
    known = declared(settings)
    for name, leaf in known.items():
        *groups, key = name.split(".")
        if known[leaf.stands_for or name].unused:
            continue
        for depth, group in enumerate(groups):
            if open_groups[: depth + 1] != groups[: depth + 1]:
                lines.append(f"{'  ' * depth}{group}:")
        open_groups, indent = groups, "  " * len(groups)
        lines += [
            f"{indent}# {leaf.description}",
            indent + _dump_yaml({key: leaf.value}).strip().replace("\n", f"\n{indent}"),
        ]
    return "\n".join(lines) + "\n"
