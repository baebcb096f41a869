"""The parameters of the transformers and mmdet detectors. Nothing here imports torch."""

import json
from dataclasses import dataclass
from typing import ClassVar

from otx.algorithms.detection.parameters import ObjectParameters
from otx.algorithms.parameters import ModelParameters
from otx.api.parameters import group, setting

OWN_BACKBONE = "config"


def checked_overrides(text: str) -> str:
    if text and not isinstance(json.loads(text), dict):
        raise ValueError('give a JSON object, such as {"section.name": 3}')
    return text


@dataclass(frozen=True)
class BorrowedModelParameters(ModelParameters):
    config_overrides: str = setting(
        "",
        'Values that replace those of the network\'s configuration, as JSON with dotted keys: {"section.name": 3}.',
        affects="ARCHITECTURE",
        parse=checked_overrides,
    )


@dataclass(frozen=True)
class TransformersModelParameters(BorrowedModelParameters):
    backbone: str = setting(
        "facebook/detr-resnet-50",
        "The whole detector: a checkpoint's name or folder, or, without pretrained weights, a type such as d_fine.",
        affects="ARCHITECTURE",
    )
    pretrained_weights: str = setting("", "A folder with a copy of the checkpoint, in place of the download.")


@dataclass(frozen=True)
class TransformersParameters(ObjectParameters):
    model: TransformersModelParameters = group(TransformersModelParameters, "The network.")


@dataclass(frozen=True)
class MMDetModelParameters(BorrowedModelParameters):
    other_backbones: ClassVar[tuple[str, ...]] = (OWN_BACKBONE,)  # beside timm's

    config: str = setting(
        "atss/atss_r50_fpn_1x_coco.py",
        "One of the configs that ship with mmdet, or the path of your own as JSON or YAML.",
        affects="ARCHITECTURE",
    )
    backbone: str = setting(
        "resnet18.a1_in1k",
        f"A timm model that replaces the config's backbone, or '{OWN_BACKBONE}' to keep that.",
        affects="ARCHITECTURE",
    )
    pretrained_weights: str = setting(
        "", f"A file with the timm backbone's weights or, with the backbone '{OWN_BACKBONE}', an mmdet checkpoint."
    )


@dataclass(frozen=True)
class MMDetParameters(ObjectParameters):
    model: MMDetModelParameters = group(MMDetModelParameters, "The network.")
