"""Finding the files of the model that a command is given, and opening it for its task to answer with."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from otx.algorithms.model_files import FileModel
from otx.algorithms.task_adapter import create_task
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelConfiguration
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError, OTXError
from otx.api.parameters import declared, flatten, hyper_parameters, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper, label_schema_to_bytes
from otx.api.templates import find_template, installed_template
from otx.api.utils.values import JsonObject
from otx.data.labels import build_schema
from otx.experiments.outputs import LATEST, OUTPUTS, PathLike, follow_latest
from otx.experiments.remote import download_model, is_url
from otx.experiments.settings import read_stored_json
from otx.experiments.workspace import Workspace
from otx.exporting.formats import FILE_SUFFIXES, FORMATS, GRAPH_SUFFIXES, load_export
from otx.exporting.formats.base import SCHEMA_FILE
from otx.runtime.model import Model
from otx.runtime.model_metadata import pipeline_class
from otx.runtime.prompts import UNNAMED
from otx.runtime.seen_images import SeenImages

if TYPE_CHECKING:
    import torch

    from otx.training.devices import Devices, Gpus

TORCH_SUFFIXES = (".pth", ".pt", ".ckpt")
EXPORT_SUFFIXES = (*FILE_SUFFIXES, ".zip")
MODEL_LIST = "otx_model.json"  # describes the files of a model that do not describe themselves
FORMAT_VERSION = 1
_KINDS = f"a .pth, {', '.join(GRAPH_SUFFIXES)} or deployment .zip file"
_USUAL_NAMES = ["weights.pth"], [each.engine.file_names()[0] for each in FORMATS], [each.archive for each in FORMATS]
_PLACES = ("models", "", "openvino", "ptq", "onnx", "model", f"{OUTPUTS}/{LATEST}/models")


@dataclass(frozen=True)
class StoredFiles:
    """A model on disk. `listed` is the content of its MODEL_LIST, if it has one."""

    path: Path
    listed: Mapping[str, Any]

    @classmethod
    def at(cls, reference: PathLike) -> Self:
        path = model_file(reference)
        listed = read_list(path.parent)
        return cls(path, listed if path.name in (MODEL_LIST, *listed.get("files", ())) else {})

    @property
    def is_foreign(self) -> bool:
        """Whether only its own task can read it."""
        return bool(self.listed) and not self.listed["is_native"]

    @property
    def is_export(self) -> bool:
        return self.listed["entrypoint"] != "base" if self.is_foreign else not is_torch_file(self.path)

    def files(self, model: Model | None) -> dict[str, Path]:
        """By the keys that a ModelEntity has for them."""
        files = {name: self.path.with_name(name) for name in self.listed.get("files", ())}
        if model is None:
            return files
        if is_torch_file(self.path):
            return files | {"weights.pth": self.path}
        beside = (file for file in self.path.parent.iterdir() if file.suffix.lower() in EXPORT_SUFFIXES)
        stems = {self.path.stem, *model.spec.metadata.graphs}
        return files | {file.name: file for file in beside if file.stem in stems}


def model_file(path: PathLike) -> Path:
    """The model that a file is, or that the output folder of an earlier command holds."""
    path = follow_latest(Path(download_model(str(path)) if is_url(path) else path).expanduser())
    if not path.exists():
        raise InputError(f"{path}: does not exist. Give {_KINDS}, or an earlier command's output.")
    if not path.is_dir():
        is_listed = path.name in (MODEL_LIST, *read_list(path.parent).get("files", ()))
        if not (is_listed or path.suffix.lower() in TORCH_SUFFIXES + EXPORT_SUFFIXES):
            raise InputError(f"{path}: is not a model file. Give {_KINDS}.")
        return path
    for place in filter(Path.is_dir, (follow_latest(path / name) for name in _PLACES)):
        if not read_list(place).get("is_native", True):
            return place / MODEL_LIST
        files = sorted(file for file in place.iterdir() if not file.name.startswith("."))
        for names in _USUAL_NAMES:
            if usual := [file for name in names for file in files if file.name.lower() == name]:
                return max(usual, key=lambda file: file.stat().st_mtime_ns)
        if graphs := [file for file in files if file.suffix.lower() in GRAPH_SUFFIXES]:
            return graphs[0]  # a model of several graphs opens from any of them
    raise InputError(
        f"{path}: holds no model. Give the output folder of `otx train`, `export`, `optimize` or `deploy`."
    )


def is_torch_file(path: Path) -> bool:
    return path.suffix.lower() in TORCH_SUFFIXES


def read_list(folder: Path) -> JsonObject:
    """Empty if the folder has none."""
    path, advice = folder / MODEL_LIST, "Use an intact copy."
    listed = read_stored_json(path, FORMAT_VERSION, advice, ["files", "is_native", "entrypoint", "template_id"])
    names = listed.get("files", [])
    if not isinstance(names, list) or any(Path(str(name)).name != name for name in names):
        raise InputError(f"{path}: is damaged. {advice}")
    return listed


def with_list(
    files: Mapping[str, bytes],
    template: ModelTemplate,
    entrypoint: str,
    parameters: Mapping[str, object],
    schema: LabelSchemaEntity,
    seen: SeenImages | None,
    is_native: bool,
) -> dict[str, bytes]:
    """A task's files, with a MODEL_LIST unless they are just those of a model that describes itself."""
    for name in files:
        if Path(name).name != name or name.startswith("."):
            raise OTXError(f"The task has stored data as '{name}', which cannot be a file's name. Choose a plain one.")
    others = [name for name in files if name != SCHEMA_FILE and not name.endswith(EXPORT_SUFFIXES)]
    if is_native and others in ([], ["weights.pth"]):
        return dict(files)
    files = {SCHEMA_FILE: label_schema_to_bytes(schema), **files}
    listed = {
        "format_version": FORMAT_VERSION,
        "template_id": template.model_template_id,
        "entrypoint": entrypoint,
        "is_native": is_native,
        "files": sorted(files),
    }
    if not is_native:
        listed |= {
            "parameters": parameters,
            "label_schema": json.loads(label_schema_to_bytes(schema)),
            "images": seen and seen.to_json(),
        }
    return files | {MODEL_LIST: json.dumps(listed, indent=2).encode()}


def load(
    weights: PathLike,
    template: PathLike | ModelTemplate | None = None,
    params: Mapping[str, object] | None = None,
    *,
    device: str | None = None,
) -> Model:
    """Open a model, to call its `predict`.

    Args:
        weights: A .pth, .xml, .onnx or .zip file, a command's output folder, or the URL of one.
        template: Needed only if the model's own is not installed.
        params: Parameters of inference to change, such as thresholds, by dotted name.
    """
    files = StoredFiles.at(weights)
    named = template if template is None or isinstance(template, ModelTemplate) else find_template(template)
    return create_task(read_model(files, named, params, device=device)).inference_model()


def open_model(
    weights: PathLike | None,
    template: PathLike | None,
    workspace: Workspace | None,
    params: Mapping[str, object] | None,
    device: str | None = None,
    gpus: "Gpus" = None,
    processes: int | None = None,
) -> FileModel:
    """The model that a command names, or else the workspace's latest.

    A .pth is loaded on `device`, or else where `gpus` or `processes` would train.
    """
    if weights is None and workspace is None and template and _needs_no_training(find_template(template)):
        return _open_published(find_template(template), params, device)
    if weights is None:
        if workspace is None:
            raise InputError("There is no model to use. Give --load-weights, or run the command in a workspace.")
        weights = workspace.latest_model()
    files, named = StoredFiles.at(weights), None if template is None else find_template(template)
    devices = None
    if not files.is_export and (gpus is not None or processes is not None):
        from otx.training.devices import Devices

        devices = Devices.chosen(gpus, processes)
    stored = read_model(files, named or (workspace.template if workspace else None), params, workspace, devices, device)
    if named and named.model_template_id != (actual := stored.template.model_template_id):
        raise InputError(f"{files.path}: is a {actual} model, not {named.model_template_id}. Leave the template out.")
    return stored


def read_model(
    files: StoredFiles,
    template: ModelTemplate | None,
    params: Mapping[str, object] | None = None,
    workspace: Workspace | None = None,
    devices: "Devices | None" = None,
    device: str | None = None,
) -> FileModel:
    """The model with its parameters as `params` and the workspace change them.

    `template` serves a model whose own is not installed. `devices` are a training run's, and `device` is for inference.
    """
    loaded: Model | None = None
    if files.is_foreign:
        if device is not None:
            raise InputError(f"{files.path}: is run by its own task, which chooses the device. Leave out --device.")
        listed = files.listed
        if template is None or template.model_template_id != listed["template_id"]:
            template = installed_template(listed["template_id"])
        trained = with_values(template.default_settings(), listed["parameters"], str(files.path), quiet=True)
        settings = with_values(trained, _read_stated(workspace, template) | flatten(params or {}), "params")
        schema, seen = LabelSchemaMapper.backward(listed["label_schema"]), SeenImages.from_json(listed["images"] or {})
    else:
        if is_torch_file(files.path):
            loaded = _load_torch(files.path, template, devices, device)
        else:
            loaded = load_export(files.path, template)
            if device is not None:
                loaded.use_device(device)
        template, trained = loaded.spec.template, loaded.spec.settings
        loaded.configure(_read_stated(workspace, template) | flatten(params or {}))
        settings, schema = loaded.spec.settings, loaded.spec.schema
        seen = loaded.spec.metadata.seen_images or SeenImages()
    before = declared(trained)
    for name, leaf in declared(settings).items():
        if leaf.value != before[name].value and leaf.is_fixed_by_training and not leaf.unused:
            raise InputError(f"{name} is fixed by training and cannot change for a trained model. Leave it out.")
    configuration = ModelConfiguration(hyper_parameters(template.hyper_parameters.data, settings), schema)
    return FileModel(files.path, files.is_export, files.files(loaded), configuration, template, seen, loaded)


def _needs_no_training(template: ModelTemplate) -> bool:
    """A model that only follows prompts has no labels to learn."""
    return pipeline_class(template).takes_prompts and template.default_settings().algo_backend.train_type != "Zeroshot"


def _open_published(template: ModelTemplate, params: Mapping[str, object] | None, device: str | None) -> FileModel:
    """A model without files, for which the task takes the published weights."""
    if device is not None:
        raise InputError("An untrained model runs on a GPU if there is one, and else on the CPU. Leave out --device.")
    settings = with_values(template.default_settings(), params or {}, "params")
    schema = build_schema(template.task_type, [UNNAMED], {}, {})
    configuration = ModelConfiguration(hyper_parameters(template.hyper_parameters.data, settings), schema)
    return FileModel(Path(template.model_template_path), False, {}, configuration, template, SeenImages(), None)


def _load_torch(path: Path, template: ModelTemplate | None, devices: "Devices | None", device: str | None) -> Model:
    from otx.algorithms.torch_model import TorchModel
    from otx.training.checkpoints import load_model
    from otx.training.devices import Devices

    if device is None:
        return TorchModel.restored(load_model(path, path), path, template, devices)
    chosen = _find_torch_device(device)
    on_cpu = TorchModel.restored(load_model(path, path), path, template, Devices())
    return TorchModel(on_cpu.spec, on_cpu.learner, chosen)


def _find_torch_device(name: str) -> "torch.device":
    import torch

    present = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        present += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if name.strip().lower() not in present:
        raise InputError(
            f"There is no device '{name}' here. A .pth runs on torch's devices, of which this machine has "
            f"{', '.join(present)}. Name one of these, or export the model for OpenVINO's."
        )
    return torch.device(name.strip().lower())


def _read_stated(workspace: Workspace | None, template: ModelTemplate) -> dict[str, object]:
    """What the user stated in the workspace, of the parameters that still matter after training."""
    if workspace is None or workspace.template.model_template_id != template.model_template_id:
        return {}
    config = workspace.configuration()
    stated, leaves = config.stated(workspace.template), declared(config.settings(workspace.template))
    return {name: leaf.value for name, leaf in leaves.items() if name in stated and not leaf.is_fixed_by_training}
