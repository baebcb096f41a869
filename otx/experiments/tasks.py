"""Opening a stored model, with its template and parameters, for its task to answer with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from otx.algorithms.model_files import FileModel
from otx.algorithms.task_adapter import create_task
from otx.api.entities.model import ModelConfiguration
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, flatten, hyper_parameters, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.api.templates import find_template, installed_template
from otx.experiments import models
from otx.experiments.outputs import PathLike
from otx.runtime.model import Model
from otx.runtime.seen_images import SeenImages

if TYPE_CHECKING:
    from otx.experiments.workspace import Workspace
    from otx.training.devices import Devices, Gpus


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
        device: Where it runs: OpenVINO's name for an export, such as GPU or AUTO, and torch's for a .pth.
    """
    files = models.StoredFiles.at(weights)
    named = template if template is None or isinstance(template, ModelTemplate) else find_template(template)
    return create_task(read_model(files, named, params, device=device)).inference_model()


def open_model(
    weights: PathLike | None,
    template: PathLike | None,
    workspace: "Workspace | None",
    params: Mapping[str, object] | None,
    device: str | None = None,
    gpus: "Gpus" = None,
    processes: int | None = None,
) -> FileModel:
    """The model that a command names, or else the workspace's latest.

    A .pth is loaded on `device`, or else where `gpus` or `processes` would train.
    """
    if weights is None:
        if workspace is None:
            raise InputError("There is no model to use. Give --load-weights, or run the command in a workspace.")
        weights = workspace.latest_model()
    files, named = models.StoredFiles.at(weights), None if template is None else find_template(template)
    devices = None
    if not files.is_export and (gpus is not None or processes is not None):
        from otx.training.devices import Devices

        devices = Devices.chosen(gpus, processes)
    stored = read_model(files, named or (workspace.template if workspace else None), params, workspace, devices, device)
    if named and named.model_template_id != (actual := stored.template.model_template_id):
        raise InputError(f"{files.path}: is a {actual} model, not {named.model_template_id}. Leave the template out.")
    return stored


def read_model(
    files: models.StoredFiles,
    template: ModelTemplate | None,
    params: Mapping[str, object] | None = None,
    workspace: "Workspace | None" = None,
    devices: "Devices | None" = None,
    device: str | None = None,
) -> FileModel:
    """The model with its parameters as `params` and the workspace change them.

    `template` serves a model whose own is not installed.
    """
    loaded: Model | None = None
    if files.is_foreign:
        if device is not None:
            raise InputError(f"{files.path}: is run by its own task, which chooses the device. Leave out --device.")
        listed = files.listed
        if template is None or template.model_template_id != listed["template_id"]:
            template = installed_template(listed["template_id"])
        trained = with_values(template.default_settings(), listed["parameters"], str(files.path), quiet=True)
        settings = with_values(trained, _stated_in(workspace, template) | flatten(params or {}), "params")
        schema, seen = LabelSchemaMapper.backward(listed["label_schema"]), SeenImages.from_json(listed["images"] or {})
    else:
        loaded = models.load_native(files.path, template, devices, device)
        template, trained = loaded.spec.template, loaded.spec.settings
        loaded.configure(_stated_in(workspace, template) | flatten(params or {}))
        settings, schema = loaded.spec.settings, loaded.spec.schema
        seen = loaded.spec.metadata.seen_images or SeenImages()
    before = declared(trained)
    for name, leaf in declared(settings).items():
        if leaf.value != before[name].value and leaf.is_fixed_by_training and not leaf.unused:
            raise InputError(f"{name} is fixed by training and cannot change for a trained model. Leave it out.")
    configuration = ModelConfiguration(hyper_parameters(template.hyper_parameters.data, settings), schema)
    return FileModel(files.path, files.is_export, files.files(loaded), configuration, template, seen, loaded)


def _stated_in(workspace: "Workspace | None", template: ModelTemplate) -> dict[str, object]:
    """What the user stated in the workspace, of the parameters that still matter after training."""
    if workspace is None or workspace.template.model_template_id != template.model_template_id:
        return {}
    config = workspace.configuration()
    stated, leaves = config.stated(workspace.template), declared(config.settings(workspace.template))
    return {name: leaf.value for name, leaf in leaves.items() if name in stated and not leaf.is_fixed_by_training}
