"""The options of a training run, declared once for the command line, for settings files and for `otx.train`."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from otx.api.configuration.configurable_parameters import GROUP_FIELDS, is_layout
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, choices_hint
from otx.api.parameters import Dataclass, check_values, declared, flatten, values_of, with_values
from otx.api.templates import installed_templates
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.api.utils.settings_files import read_settings
from otx.api.utils.values import JsonObject, as_type, naming, read_fields
from otx.experiments.remote import is_url
from otx.experiments.run.submission import SECTIONS, Section
from otx.experiments.settings import FORMAT_VERSION, absolute_paths, without_version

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
Hook = Callable[[Any], object]
HOOKS = AFTER_FOLDS, DEPLOYMENT = "post_cross_validation_hook", "deployment_hook"
Reader = Callable[[object, Path, str], object]


@dataclass(frozen=True)
class Layer:
    """Some parameter values, and where they came from."""

    source: str
    values: Mapping[str, Any]
    # Only for a file that lists every value, as those that otx writes do: the names that it marks as chosen.
    marked: Sequence[str] | None = None
    is_resumed: bool = False

    def values_for(self, defaults: Dataclass) -> dict[str, object]:
        """In a resumed run, a parameter that is newer than the run stays off, even if the template now sets it."""
        known = declared(defaults) if self.is_resumed else {}
        unset = {name: leaf.default for name, leaf in known.items() if leaf.value != leaf.default}
        return unset | check_values(defaults, self.values, self.source)

    def stated(self, defaults: Dataclass) -> tuple[set[str], set[str]]:
        """The names that it gives, and those of them that someone chose."""
        known, values = declared(defaults), self.values_for(defaults)
        if self.marked is None:
            return set(values), set(values)
        return set(values), {
            name for name, value in values.items() if name in self.marked or value != known[name].value
        }


def absolute_path(value: object, base: Path, what: str) -> str:
    """Or a URL. The empty text undoes what an earlier layer has set."""
    given = as_type(str, value)
    return given if is_url(given) or not given else str((base / Path(given).expanduser()).absolute())


def read_template(value: object, base: Path, what: str) -> object:
    return absolute_path(value, base, what) if as_type(str, value).lower().endswith((".yaml", ".yml")) else value


def read_group_rule(value: object, base: Path, what: str) -> object:
    from otx.data.splitting.groups import is_group_table

    return absolute_path(value, base, what) if is_group_table(as_type(str, value)) else value


def read_hook(value: object, base: Path, what: str) -> object:
    if callable(value):
        return value
    file, _, function = (given := as_type(str, value)).rpartition(":")
    return f"{absolute_path(file, base, what)}:{function}" if file.endswith(".py") else given


def read_gpus(value: object, base: Path, what: str) -> str:
    return ",".join(as_type(list[str], value))


def read_tags(value: object, base: Path, what: str) -> list[str]:
    return list(dict.fromkeys(as_type(list[str], value)))


def read_names(value: object, base: Path, what: str) -> list[str]:
    """Several, in a list or with commas between them."""
    return [word.strip() for given in read_tags(value, base, what) for word in given.split(",") if word.strip()]


def read_run_id(value: object, base: Path, what: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", given := as_type(str, value)):
        raise ValueError(f"names a folder, so it must be up to 100 letters, digits, dots and dashes; not '{given}'.")
    return given


def read_notes(value: object, base: Path, what: str) -> dict[str, str]:
    pairs = _read_pairs(value).items()
    return {key: HIDDEN if is_secret_name(key) else redacted(as_type(str, given)) for key, given in pairs}


def read_validation_sets(value: object, base: Path, what: str) -> dict[str, list[str]]:
    sets = _read_pairs(value)
    if taken := [name for name in sets if name in ("val", "train")]:
        raise ValueError(f"cannot be called {taken[0]}, which is the name of the usual one. Choose another name.")
    return {name: absolute_paths(roots, base, f"{what}.{name}") for name, roots in sets.items()}


def _read_pairs(value: object) -> dict[str, object]:
    """A mapping, or texts such as key=value."""
    if isinstance(value, Mapping):
        return as_type(dict[str, object], value)
    pairs: dict[str, object] = {}
    for given in as_type(list[str], value):
        key, equals, rest = given.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"must be name=value, not '{given}'.")
        if key.strip() in pairs:
            raise ValueError(f"gives '{key}' twice.")
        pairs[key.strip()] = rest
    return pairs


def option(help: str, metavar: str | None = None, read: Reader | None = None, **facts: object) -> Any:
    """Declare an option, which is read as its annotation says.

    Args:
        help: Its text in `otx train --help`.
        metavar: What that calls its value.
        read: Goes first. It gets the value, the folder at which relative paths start, and a name for errors.
        **facts: Its `place`; the `heading` of the group it begins; limits for `read_value`; or argparse's keywords.
    """
    return field(default=None, metadata={"help": help, "metavar": metavar, "read": read, "place": SAVED} | facts)


def switch(help: str, **facts: str) -> Any:
    return option(help, None, None, action="store_true", **facts)


def short_for(parameter: str, help: str, metavar: str | None = None) -> object:
    """Declare a short name for a parameter, which then reads the value. Without a `metavar` it is a switch."""
    return option(help, metavar, action=None if metavar else "store_true", place=FILE, parameter=parameter)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """A run's options, of which None is "not stated", and the layers of its template's parameters."""

    template: str | None = option(
        "A template's id, name or path. Default: by the data.", "TEMPLATE", read_template, heading="Common options"
    )
    train_data_roots: list[str] | None = option(
        "Training data: a whole dataset or one subset's folder; several with commas between them.",
        "DIR",
        absolute_paths,
    )
    task: str | None = option("Such as classification or detection. Default: detected from the data.", "TASK")
    output: str | None = option("The run's folder. Default: a dated one in a workspace.", "DIR", place=CALL)
    force: bool | None = switch("Replace the run in that folder, once the new one has finished.", place=CALL)
    effort: object = short_for("learning_parameters.effort", "fast, standard or thorough (on a GPU).", "EFFORT")
    max_latency: float | None = option(
        "Choose the template and input size to answer in this time, such as 15ms.",
        "MS",
        parse=lambda text: text.strip().lower().removesuffix("ms"),
        low=0.01,
        high=1e6,
        place=FILE,
    )
    epochs: object = short_for("learning_parameters.num_iters", "The most epochs.", "N")
    batch_size: object = short_for("learning_parameters.batch_size", "Images in a fine-tuning step.", "N")
    lr: object = short_for("learning_parameters.learning_rate", "The learning rate of fine-tuning.", "RATE")
    input_size: object = short_for("learning_parameters.input_size", "A side, or HEIGHTxWIDTH, in pixels.", "SIZE")
    time_budget: object = short_for("learning_parameters.time_budget", "The most time, such as 90s or 10m.", "TIME")
    workspace: str | None = option("Default: the current folder, if it is one.", "DIR", place=CALL)
    seed: int | None = option("Determines every random choice. Default: 0.", "N", low=0)

    val_data_roots: list[str] | None = option(
        "Validation data. Default: the dataset's own, else a split.",
        "DIR",
        absolute_paths,
        heading="Data and validation",
    )
    train_ann_files: list[str] | None = option("COCO annotations to use for training.", "FILE", absolute_paths)
    val_ann_files: list[str] | None = option("COCO annotations to use for validation.", "FILE", absolute_paths)
    unlabeled_data_roots: list[str] | None = option("Unlabelled images, to learn from as well.", "DIR", absolute_paths)
    unlabeled_file_list: list[str] | None = option(
        "Use only the unlabelled images that this lists.", "FILE", absolute_paths
    )
    data: str | None = option("A data.yaml that names the data roots.", "FILE", place=CALL)
    skip_unlabeled_images: bool | None = switch("Leave out images without an annotation file, else background.")
    test_fraction: float | None = option(
        "Set this share of the images aside for `otx eval`, such as 0.2.", "SHARE", low=0, high=0.5
    )
    group_by: str | None = option(
        "Keep groups in one subset: a regular expression or a .csv file.", "RULE", read_group_rule
    )
    validation_set: dict[str, list[str]] | None = option(
        "A further set to score, beside the one called val.", "NAME=DIR", read_validation_sets, action="append"
    )
    select_on: str | None = option("The validation set that chooses the model. Default: val.", "NAME")
    skip_validation: list[str] | None = option("Leave this validation set out.", "NAME", read_names, action="append")
    split_version: int | None = option("", low=1, high=1)  # 1 in a resumed run of that format version
    train_type: object = short_for(
        "algo_backend.train_type",
        "Incremental (the default), Semisupervised, Selfsupervised or, for SAM, Zeroshot.",
        "TYPE",
    )
    check_labels: object = short_for(
        "algo_backend.enable_noisy_label_detection", "List the labels that are most likely wrong."
    )

    load_weights: str | None = option(
        "Start from this model: a .pth, a run's folder or a URL.",
        "PATH",
        absolute_path,
        heading="Starting from another model",
    )
    teacher: str | None = option("Distil from this trained model: a .pth or a run's folder.", "RUN", absolute_path)
    resume_from: str | None = option(
        "Go on with this run: its folder, checkpoint or URL. It needs no other flag.", "RUN", place=CALL
    )

    gpus: str | None = option(
        "One rank on each of these GPUs. Default: the first, if any.", "0,1", read_gpus, heading="Devices and code"
    )
    processes: int | None = option("Train in this many CPU ranks.", "N")
    deterministic: bool | None = switch("Use only GPU kernels that repeat exactly.")
    mem_cache_size: object = short_for("algo_backend.mem_cache_size", "Memory for caches, such as 2G.", "SIZE")
    extra_code_directory: str | None = option("A folder with your own templates and code.", "DIR", absolute_path)

    enable_hpo: bool | None = switch(
        "Search for the best template, input size and parameters.", heading="Search and cross-validation"
    )
    hpo_time_ratio: float | None = option("The search's time, in trainings. Default: 4.", "RATIO", low=1)
    hpo_config: str | None = option(
        "What to search. Default: hpo_config.yaml, else the declared ranges.", "FILE", absolute_path
    )
    # otx sets these for a new search: the other models to try, and the user's values for another template.
    hpo_candidates: list[dict[str, object]] | None = option("")
    hpo_stated: dict[str, object] | None = option("")
    cross_validation: int | None = option("Score K stratified folds, then train as usual.", "K", low=2)
    post_cross_validation_hook: str | Hook | None = option(
        "A function to give the folds' metrics to.", "FILE.py:NAME", read_hook
    )

    run_id: str | None = option(
        "The run's name, and its folder's under outputs/.",
        "ID",
        read_run_id,
        place=FILE,
        heading="Records and tracking",
    )
    tag: list[str] | None = option("A word to find the run by. It may be repeated.", "TAG", read_tags, action="append")
    note: dict[str, str] | None = option(
        "A fact to keep with the run. It may be repeated.", "KEY=VALUE", read_notes, action="append"
    )
    tracker: list[str] | None = option("Also log to mlflow, wandb or comet.", "NAME", read_names, action="append")
    tracker_project: str | None = option("The tracker's project or experiment. Default: otx.", "NAME")
    tensorboard: bool | None = switch("Serve the curves on loopback while training.")
    track_resource_usage: list[Literal["cpu", "gpu", "all"]] | None = option(
        "Write resource_usage.yaml.", "cpu,gpu,all", read_names, nargs="?", const="all"
    )
    remote_dir: str | None = option(
        "Keep a copy of the run there, such as s3://bucket/run.", "URL", absolute_path, place=FILE
    )
    deployment_hook: str | Hook | None = option("A function to give the finished run to.", "FILE.py:NAME", read_hook)
    regression_test_folder: str | None = option("Fail if the run's files differ from those here.", "DIR", absolute_path)
    regression_tolerance: float | None = option("By how much numbers may differ. Default: 0.001.", "GAP", low=0)

    rdzv_endpoint: str | None = option(
        "Where the nodes meet: on the node whose base rank is 0.",
        "HOST:PORT",
        place=CALL,
        heading="Many nodes (under torchrun or srun, none of these is needed)",
    )
    base_rank: int | None = option("The number of ranks on the nodes before this one.", "N", place=CALL)
    world_size: int | None = option("The number of ranks on all nodes. Default: this node's.", "N", place=CALL)

    submit: Section | None = option(
        "Run as a job, with that section of the --config files.",
        "slurm|ray|azureml",
        place=CALL,
        heading="Submitting a job",
    )
    num_nodes: int | None = option("Nodes, each with the --gpus or --processes given. Default: 1.", "N", place=CALL)
    max_run_duration: str | None = option(
        "When the job is stopped, with a checkpoint; such as 12h.", "TIME", place=CALL
    )
    wait: bool | None = switch("Show the job's log until it ends, and exit with its status.", place=CALL)
    dry_run: bool | None = switch("Check the settings and the data, and print the job.", place=CALL)
    run_recovery_id: str | None = option("Go on with a job that failed or timed out.", "ID", place=CALL)
    pytest_mark: str | None = option(
        "After training, run the extra code's tests that have this mark.", "MARK", place=CALL
    )

    layers: list[Layer] = field(default_factory=list)
    files: tuple[Path, ...] = ()  # the settings files that were given

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object], params: Mapping[str, Any] | None = None) -> Self:
        for name in arguments.keys() - OPTIONS.keys():
            raise TypeError(f"train() got an unexpected keyword argument '{name}'")
        stated = cls._read(arguments, Path(), flag_of)
        short_names, values = _expand_short_names(stated, flag_of), flatten(params or {})
        for layer in short_names:
            for name, value in layer.values.items():
                if str(values.get(name, value)) != str(value):
                    raise InputError(f"{layer.source} is short for {name}, which has another value. Leave one out.")
        return cls(**stated, layers=[*short_names, Layer("params", params or {})])

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_entries(read_settings(path), path)

    @classmethod
    def from_entries(cls, entries: JsonObject, path: Path) -> Self:
        """Options and parameter groups stand side by side. Relative paths start at the file's folder."""
        version, entries = without_version(entries, path)
        own = [name for name, each in OPTIONS.items() if each["place"] != CALL]
        groups = {key: value for key, value in entries.items() if key not in (*own, *SECTIONS, STATED)}
        for key, value in groups.items():
            if "." not in key and not isinstance(value, dict | None) and "type" not in groups:
                advice = f"Give it as {flag_of(key)}." if key in OPTIONS else choices_hint(key, own)
                raise InputError(f"In {path}, there is no setting '{key}'. {advice}")
        stated = cls._read({key: entries.get(key) for key in own}, path.parent, lambda key: f"In {path}, {key}")
        marked = None
        if STATED in entries:
            with naming(f"In {path}, {STATED}"):
                marked = as_type(list[str], entries[STATED] or [])
        elif version == 1 or is_layout(groups):  # these list every value too
            marked = [name.removesuffix(".assigned") for name in flatten(groups) if name.endswith(".assigned")]
        layers = [Layer(str(path), _read_values(groups), marked), *_expand_short_names(stated, lambda _: str(path))]
        return cls(**stated, layers=layers)

    @classmethod
    def _read(cls, entries: Mapping[str, object], base: Path, name_of: Callable[[str], str]) -> dict[str, Any]:
        given = dict(entries)
        for name, value in entries.items():
            if value is not None and (read := OPTIONS[name]["read"]):
                with naming(name_of(name)):
                    given[name] = read(value, base, name_of(name))
        return read_fields(cls, given, name_of)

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

    def with_parameters(self, values: Mapping[str, object], source: str) -> Self:
        return replace(self, layers=[*self.layers, Layer(source, values)])

    def without_search(self) -> Self:
        return replace(
            self, enable_hpo=None, hpo_time_ratio=None, hpo_config=None, hpo_candidates=None, hpo_stated=None
        )

    def settings(self, template: ModelTemplate) -> Any:
        """The template's parameters, with the layers' values."""
        settings = template.default_settings()
        for layer in self.layers:
            settings = with_values(settings, layer.values_for(settings), layer.source, quiet=True)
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

    def entries(self, template: ModelTemplate) -> JsonObject:
        """The content of config.yaml, which `read` takes."""
        installed = template.model_template_path in {each.model_template_path for each in installed_templates()}
        saved = {name: getattr(self, name) for name, each in OPTIONS.items() if each["place"] == SAVED}
        saved |= {name: _name_hook(value) for name, value in saved.items() if callable(value)}
        saved["template"] = template.model_template_id if installed else template.model_template_path
        saved["load_weights"] = self.load_weights and redacted(self.load_weights)
        parameters = {STATED: sorted(self.stated(template))} | values_of(self.settings(template))
        return {"format_version": FORMAT_VERSION} | saved | parameters


OPTIONS = {each.name: each.metadata for each in fields(TrainConfig) if each.metadata}  # in the order of --help


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def encode_config(entries: dict[str, object]) -> dict[str, bytes]:
    texts = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True), json.dumps(entries, indent=2) + "\n"
    return {name: text.encode() for name, text in zip(CONFIG_FILES, texts, strict=True)}


def _expand_short_names(stated: Mapping[str, object], source: Callable[[str], str]) -> list[Layer]:
    parameters = {name: OPTIONS[name].get("parameter") for name in stated}
    return [Layer(source(name), {parameter: stated[name]}) for name, parameter in parameters.items() if parameter]


def _read_values(entries: dict[str, object]) -> JsonObject:
    """Plain values, from those or from the layout of OTX 1.6, in which each parameter is a mapping of its own."""
    values = {}
    for key, entry in entries.items():
        if isinstance(entry, dict) and ("value" in entry or "default_value" in entry):
            values[key] = entry.get("value", entry.get("default_value"))
        elif not (is_layout(entries) and key in GROUP_FIELDS):
            values[key] = _read_values(entry) if isinstance(entry, dict) else entry
    return values


def _name_hook(hook: Hook) -> str | None:
    """What a settings file can hold of it: nothing, for a function that no other process could import."""
    module, name = getattr(hook, "__module__", None) or "", getattr(hook, "__name__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is hook
    return f"{module}:{name}" if is_importable else None
