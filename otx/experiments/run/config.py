"""The options of a training run, declared once for the command line, for settings files and for `otx.train`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import yaml

from otx.api.configuration.configurable_parameters import is_layout
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, choices_hint
from otx.api.parameters import Dataclass, checked_values, declared, flatten, values_of, with_values
from otx.api.templates import installed_templates
from otx.api.utils.secrets import redacted
from otx.api.utils.settings_files import read_settings
from otx.experiments.run import option_types as types
from otx.experiments.run.hooks import Hook, hook_name
from otx.experiments.run.job_settings import SECTIONS
from otx.experiments.settings import FORMAT_VERSION, absolute_paths, parameter_values, without_version

CONFIG_FILES = ("config.yaml", "config.json")
STATED = "stated"
DATA_FIELDS = (
    "train_data_roots",
    "val_data_roots",
    "train_ann_files",
    "val_ann_files",
    "unlabeled_data_roots",
    "unlabeled_file_list",
)
# Where an option may stand. run.json keeps a FILE one, so that a repeat of the run does not claim it too.
SAVED, FILE, CALL = "saved in config.yaml", "in a settings file", "only in a call"


@dataclass(frozen=True)
class Layer:
    """Some parameter values, and where they came from."""

    source: str
    values: Mapping[str, Any]
    # Only for a file that lists every value, as those that otx writes do: the names that it marks as chosen.
    marked: Sequence[str] | None = None

    def stated(self, defaults: Dataclass) -> tuple[set[str], set[str]]:
        """The names that it gives, and those of them that someone chose."""
        known, values = declared(defaults), checked_values(defaults, self.values, self.source)
        if self.marked is None:
            return set(values), set(values)
        return set(values), {
            name for name, value in values.items() if name in self.marked or value != known[name].value
        }


def option(
    read: types.Reader, help: str, metavar: str | None = None, *, place: str = SAVED, parameter: str = "", **flag: Any
) -> Any:
    """Declare an option. One with a `parameter` is a short name for that. `flag` goes to `add_argument`."""
    facts = {"read": read, "place": FILE if parameter else place, "parameter": parameter}
    return field(default=None, metadata=facts | {"flag": {"help": help, "metavar": metavar, **flag}})


def switch(help: str, **facts: Any) -> Any:
    return option(types.scalar(bool), help, action="store_true", **facts)


def short_for(parameter: str, help: str, metavar: str) -> Any:
    return option(types.as_given, help, metavar, parameter=parameter)


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """Common options"""

    template: str | None = option(types.template, "A template's id, name or path. Default: by the data.", "TEMPLATE")
    train_data_roots: list[str] | None = option(
        absolute_paths,
        "Training data: a whole dataset or one subset's folder; several with commas between them.",
        "DIR",
    )
    task: str | None = option(
        types.text, "Such as classification or detection. Default: detected from the data.", "TASK"
    )
    output: str | None = option(
        types.as_given, "The run's folder. Default: a dated one in a workspace.", "DIR", place=CALL
    )
    force: bool | None = switch("Replace the run in that folder, once the new one has finished.", place=CALL)
    effort: str | None = short_for("learning_parameters.effort", "fast, standard or thorough (on a GPU).", "EFFORT")
    max_latency: float | None = option(
        types.milliseconds, "Choose the template and input size to answer in this time, such as 15ms.", "MS", place=FILE
    )
    epochs: int | None = short_for("learning_parameters.num_iters", "The most epochs.", "N")
    batch_size: int | None = short_for("learning_parameters.batch_size", "Images in a fine-tuning step.", "N")
    lr: float | None = short_for("learning_parameters.learning_rate", "The learning rate of fine-tuning.", "RATE")
    input_size: str | None = short_for("learning_parameters.input_size", "A side, or HEIGHTxWIDTH, in pixels.", "SIZE")
    time_budget: str | None = short_for("learning_parameters.time_budget", "The most time, such as 90s or 10m.", "TIME")
    workspace: str | None = option(types.as_given, "Default: the current folder, if it is one.", "DIR", place=CALL)
    seed: int | None = option(types.scalar(int, low=0), "Determines every random choice. Default: 0.", "N")


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """Starting from another model"""

    load_weights: str | None = option(types.path, "Start from this model: a .pth, a run's folder or a URL.", "PATH")
    teacher: str | None = option(types.path, "Distil from this trained model: a .pth or a run's folder.", "RUN")
    resume_from: str | None = option(
        types.as_given, "Go on with this run: its folder, checkpoint or URL. It needs no other flag.", "RUN", place=CALL
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data and validation"""

    val_data_roots: list[str] | None = option(
        absolute_paths, "Validation data. Default: the dataset's own, else a split.", "DIR"
    )
    train_ann_files: list[str] | None = option(absolute_paths, "COCO annotations to use for training.", "FILE")
    val_ann_files: list[str] | None = option(absolute_paths, "COCO annotations to use for validation.", "FILE")
    unlabeled_data_roots: list[str] | None = option(absolute_paths, "Unlabelled images, to learn from as well.", "DIR")
    unlabeled_file_list: list[str] | None = option(
        absolute_paths, "Use only the unlabelled images that this lists.", "FILE"
    )
    data: str | None = option(types.as_given, "A data.yaml that names the data roots.", "FILE", place=CALL)
    skip_unlabeled_images: bool | None = switch("Leave out images without an annotation file, else background.")
    test_fraction: float | None = option(
        types.scalar(float, low=0, high=0.5), "Set this share of the images aside for `otx eval`, such as 0.2.", "SHARE"
    )
    group_by: str | None = option(
        types.group_by, "Keep groups in one subset: a regular expression or a .csv file.", "RULE"
    )
    validation_set: dict[str, list[str]] | None = option(
        types.validation_sets, "A further set to score, beside the one called val.", "NAME=DIR", action="append"
    )
    select_on: str | None = option(types.text, "The validation set that chooses the model. Default: val.", "NAME")
    skip_validation: list[str] | None = option(types.names(), "Leave this validation set out.", "NAME", action="append")
    split_version: int | None = option(
        types.scalar(int, low=1, high=1), ""
    )  # 1 in a resumed run of that format version
    train_type: str | None = short_for(
        "algo_backend.train_type",
        "Incremental (the default), Semisupervised, Selfsupervised or, for SAM, Zeroshot.",
        "TYPE",
    )
    check_labels: bool | None = switch(
        "List the labels that are most likely wrong.", parameter="algo_backend.enable_noisy_label_detection"
    )


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Devices and code"""

    gpus: str | None = option(types.gpus, "One rank on each of these GPUs. Default: the first, if any.", "0,1")
    processes: int | None = option(types.scalar(int), "Train in this many CPU ranks.", "N")
    deterministic: bool | None = switch("Use only GPU kernels that repeat exactly.")
    mem_cache_size: str | None = short_for("algo_backend.mem_cache_size", "Memory for caches, such as 2G.", "SIZE")
    extra_code_directory: str | None = option(types.path, "A folder with your own templates and code.", "DIR")


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Search and cross-validation"""

    enable_hpo: bool | None = switch("Search for good parameters, then train with the best.")
    hpo_time_ratio: float | None = option(
        types.scalar(float, low=1), "The search's time, in trainings. Default: 4.", "RATIO"
    )
    hpo_config: str | None = option(
        types.path, "What to search. Default: hpo_config.yaml, else the declared ranges.", "FILE"
    )
    cross_validation: int | None = option(
        types.scalar(int, low=2), "Score K stratified folds, then train as usual.", "K"
    )
    post_cross_validation_hook: str | Hook | None = option(
        types.hook, "A function to give the folds' metrics to.", "FILE.py:NAME"
    )


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """Records and tracking"""

    run_id: str | None = option(types.run_id, "The run's name, and its folder's under outputs/.", "ID", place=FILE)
    tag: list[str] | None = option(
        types.texts, "A word to find the run by. It may be repeated.", "TAG", action="append"
    )
    note: dict[str, str] | None = option(
        types.notes, "A fact to keep with the run. It may be repeated.", "KEY=VALUE", action="append"
    )
    tracker: list[str] | None = option(types.names(), "Also log to mlflow, wandb or comet.", "NAME", action="append")
    tracker_project: str | None = option(types.text, "The tracker's project or experiment. Default: otx.", "NAME")
    tensorboard: bool | None = switch("Serve the curves on loopback while training.")
    track_resource_usage: list[str] | None = option(
        types.names("cpu", "gpu", "all"), "Write resource_usage.yaml.", "cpu,gpu,all", nargs="?", const="all"
    )
    remote_dir: str | None = option(
        types.path, "Keep a copy of the run there, such as s3://bucket/run.", "URL", place=FILE
    )
    deployment_hook: str | Hook | None = option(types.hook, "A function to give the finished run to.", "FILE.py:NAME")
    regression_test_folder: str | None = option(types.path, "Fail if the run's files differ from those here.", "DIR")
    regression_tolerance: float | None = option(
        types.scalar(float, low=0), "By how much numbers may differ. Default: 0.001.", "GAP"
    )


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """Many nodes (under torchrun or srun, none of these is needed)"""

    rdzv_endpoint: str | None = option(
        types.text, "Where the nodes meet: on the node whose base rank is 0.", "HOST:PORT", place=CALL
    )
    base_rank: int | None = option(
        types.scalar(int), "The number of ranks on the nodes before this one.", "N", place=CALL
    )
    world_size: int | None = option(
        types.scalar(int), "The number of ranks on all nodes. Default: this node's.", "N", place=CALL
    )


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Submitting a job"""

    submit: str | None = option(
        types.text, "Run as a job, with that section of the --config files.", "slurm|ray|azureml", place=CALL
    )
    num_nodes: int | None = option(
        types.scalar(int), "Nodes, each with the --gpus or --processes given. Default: 1.", "N", place=CALL
    )
    max_run_duration: str | None = option(
        types.as_given, "When the job is stopped, with a checkpoint; such as 12h.", "TIME", place=CALL
    )
    wait: bool | None = switch("Show the job's log until it ends, and exit with its status.", place=CALL)
    dry_run: bool | None = switch("Check the settings and the data, and print the job.", place=CALL)
    run_recovery_id: str | None = option(types.as_given, "Go on with a job that failed or timed out.", "ID", place=CALL)
    pytest_mark: str | None = option(
        types.text, "After training, run the extra code's tests that have this mark.", "MARK", place=CALL
    )


OPTION_GROUPS = (
    CommonOptions,
    DataOptions,
    StartOptions,
    MachineOptions,
    TuningOptions,
    RecordOptions,
    NodeOptions,
    JobOptions,
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    JobOptions, NodeOptions, RecordOptions, TuningOptions, MachineOptions, StartOptions, DataOptions, CommonOptions
):
    """A run's options, of which None is "not stated", and the layers of its template's parameters."""

    layers: list[Layer] = field(default_factory=list)
    files: tuple[Path, ...] = ()  # the settings files that were given

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], params: Mapping[str, Any] | None = None) -> Self:
        for name in arguments.keys() - _options().keys():
            raise TypeError(f"train() got an unexpected keyword argument '{name}'")
        stated = cls._read(arguments, Path(), flag_of)
        short_names, values = _short_names(stated, flag_of), flatten(params or {})
        for layer in short_names:
            for name, value in layer.values.items():
                if str(values.get(name, value)) != str(value):
                    raise InputError(f"{layer.source} is short for {name}, which has another value. Leave one out.")
        return cls(**stated, layers=[*short_names, Layer("params", params or {})])

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_entries(read_settings(path), path)

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any], path: Path) -> Self:
        """Options and parameter groups stand side by side. Relative paths start at the file's folder."""
        version, entries = without_version(entries, path)
        own = [name for name, each in _options().items() if each.metadata["place"] != CALL]
        groups = {key: value for key, value in entries.items() if key not in (*own, *SECTIONS, STATED)}
        for key, value in groups.items():
            if "." not in key and not isinstance(value, dict | None) and "type" not in groups:
                advice = f"Give it as {flag_of(key)}." if key in _options() else choices_hint(key, own)
                raise InputError(f"In {path}, there is no setting '{key}'. {advice}")
        stated = cls._read({key: entries.get(key) for key in own}, path.parent, lambda key: f"In {path}, {key}")
        marked = None
        if STATED in entries:
            marked = types.converted(types.texts, entries[STATED] or [], path, f"In {path}, {STATED}")
        elif version == 1 or is_layout(groups):  # these list every value too
            marked = [name.removesuffix(".assigned") for name in flatten(groups) if name.endswith(".assigned")]
        layers = [Layer(str(path), parameter_values(groups), marked), *_short_names(stated, lambda _: str(path))]
        return cls(**stated, layers=layers)

    @staticmethod
    def _read(entries: Mapping[str, Any], base: Path, named: Callable[[str], str]) -> dict[str, Any]:
        return {
            name: types.converted(_options()[name].metadata["read"], value, base, named(name))
            for name, value in entries.items()
            if value is not None
        }

    def over(self, lower: "TrainConfig") -> Self:
        """These settings, with those of `lower` where these state none."""
        missing = {name: value for name, value in vars(lower).items() if getattr(self, name) is None}
        if self.gpus is not None or self.processes is not None:
            missing = {name: value for name, value in missing.items() if name not in ("gpus", "processes")}
        for subset in ("train", "val"):
            if getattr(self, f"{subset}_data_roots") not in (None, getattr(lower, f"{subset}_data_roots")):
                missing.pop(f"{subset}_ann_files", None)
        if self.note and lower.note:
            missing["note"] = lower.note | self.note
        return replace(self, **missing, layers=[*lower.layers, *self.layers])

    def with_parameters(self, values: Mapping[str, Any], source: str) -> Self:
        return replace(self, layers=[*self.layers, Layer(source, values)])

    def settings(self, template: ModelTemplate) -> Any:
        """The template's parameters, with the layers' values."""
        settings = template.default_settings()
        for layer in self.layers:
            settings = with_values(settings, layer.values, layer.source, quiet=True)
        return settings

    def stated(self, template: ModelTemplate) -> frozenset[str]:
        """The parameters whose values someone chose, even if they equal the defaults."""
        defaults, names = template.default_settings(), set[str]()
        if self.split_version == 1:  # such a run derived no value from another, and must not begin to
            return frozenset(name for name, leaf in declared(defaults).items() if not leaf.unused)
        for layer in self.layers:
            given, chosen = layer.stated(defaults)
            names = (names - given) | chosen
        return frozenset(names)

    @property
    def has_unlabeled(self) -> bool:
        return bool(self.unlabeled_data_roots or self.unlabeled_file_list)

    @property
    def data_paths(self) -> dict[str, list[str]]:
        return {name: paths for name in DATA_FIELDS if (paths := getattr(self, name))}

    def entries(self, template: ModelTemplate) -> dict[str, Any]:
        """The content of config.yaml, which `read` takes."""
        installed = template.model_template_path in {each.model_template_path for each in installed_templates()}
        saved = {name: getattr(self, name) for name, each in _options().items() if each.metadata["place"] == SAVED}
        saved |= {name: hook_name(value) for name, value in saved.items() if callable(value)}
        saved["template"] = template.model_template_id if installed else template.model_template_path
        saved["load_weights"] = self.load_weights and redacted(self.load_weights)
        parameters = {STATED: sorted(self.stated(template))} | values_of(self.settings(template))
        return {"format_version": FORMAT_VERSION} | saved | parameters


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def config_files(entries: dict[str, Any]) -> dict[str, bytes]:
    texts = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True), json.dumps(entries, indent=2) + "\n"
    return {name: text.encode() for name, text in zip(CONFIG_FILES, texts, strict=True)}


def _options() -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(TrainConfig) if each.metadata}


def _short_names(stated: Mapping[str, Any], source: Callable[[str], str]) -> list[Layer]:
    parameters = {name: _options()[name].metadata["parameter"] for name in stated}
    return [Layer(source(name), {parameter: stated[name]}) for name, parameter in parameters.items() if parameter]
