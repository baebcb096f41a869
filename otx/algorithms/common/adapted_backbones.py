"""From any template to self-supervised training of its backbone, and from that backbone back into a template."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from otx.algorithms.common.backbones import timm_name
from otx.algorithms.effective_settings import follow_backbone
from otx.algorithms.parameters import SELF_SUPERVISED, TaskParameters
from otx.algorithms.torch_model import build_learner
from otx.api.entities.model_template import ModelTemplate
from otx.api.errors import InputError
from otx.api.parameters import declared, with_values
from otx.api.templates import installed_template
from otx.runtime.model_metadata import ModelSpec
from otx.training.checkpoints import StoredModel
from otx.training.learner import Learner

logger = logging.getLogger(__name__)

TEMPLATE_ID = "backbone-self-supervised"
_PREFIX = "adapted.network."
_OF_THE_BACKBONE = ("backbone", "pretrained", "pretrained_weights", "trainable_fraction")


def is_self_supervised(settings: TaskParameters) -> bool:
    """A task that only implements the interfaces may lack the parameter."""
    return getattr(getattr(settings, "algo_backend", None), "train_type", None) == SELF_SUPERVISED


def switch_to_self_supervised(
    template: ModelTemplate, settings: TaskParameters, stated: frozenset[str]
) -> tuple[ModelTemplate, TaskParameters, frozenset[str]]:
    """The self-supervised template, with this one's backbone and with the parameters that the user has stated."""
    if template.model_template_id == TEMPLATE_ID:
        return template, settings, stated
    own = installed_template(TEMPLATE_ID)
    known = declared(own.default_settings())
    values = {name: leaf.value for name, leaf in declared(settings).items() if name in stated}
    if idle := [name for name in values if name not in known]:
        logger.warning("Self-supervised training has no use for %s.", ", ".join(idle))
    values = {f"model.{name}": getattr(settings.model, name) for name in _OF_THE_BACKBONE} | values
    # The step that suits a backbone's weights is the template's to know.
    learning = follow_backbone(template, settings, stated).learning_parameters
    step = learning.learning_rate * learning.backbone_rate_factor / known["learning_parameters.learning_rate"].value
    values.setdefault("learning_parameters.backbone_rate_factor", min(step, 10))
    values = {name: value for name, value in values.items() if name in known}
    return own, with_values(own.default_settings(), values, "the parameters", quiet=True), frozenset(values)


def with_adapted_backbone(settings: TaskParameters, stated: frozenset[str], adapted: StoredModel) -> TaskParameters:
    """The adapted weights' own name, if the network is the same, since the learning rate follows that name."""
    theirs = adapted.metadata.parameters["model"]["backbone"]
    if "model.backbone" in stated or not _is_same_network(settings.model.backbone, theirs):
        return settings
    return with_values(settings, {"model.backbone": theirs}, "the parameters", quiet=True)


def build_on_adapted(spec: ModelSpec[TaskParameters], adapted: StoredModel, source: object) -> Learner:
    """A new model, in which the adapted weights stand in for the pretrained ones."""
    model, theirs = spec.settings.model, adapted.metadata.parameters["model"]["backbone"]
    if not _is_same_network(model.backbone, theirs):
        raise InputError(
            f"{source}: has the backbone {theirs}, not {model.backbone}. "
            f"Choose a template with that backbone, or add `params --model.backbone {theirs}`."
        )
    weights = {name.removeprefix(_PREFIX): value for name, value in adapted.weights.items() if name.startswith(_PREFIX)}
    with tempfile.TemporaryDirectory(prefix="otx-") as folder:
        path = Path(folder) / "backbone.safetensors"
        save_file({name: value.contiguous() for name, value in weights.items()}, path)
        settings = replace(spec.settings, model=replace(model, pretrained=True, pretrained_weights=str(path)))
        return build_learner(replace(spec, settings=settings), pretrained=True)


def _is_same_network(backbone: str, other: str) -> bool:
    return timm_name(backbone).partition(".")[0] == timm_name(other).partition(".")[0]
