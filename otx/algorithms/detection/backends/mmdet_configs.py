"""Importing mmdet, reading its configs, and building layers from a config that may come from anyone."""

import json
import warnings
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from otx.api.errors import InputError, nearest_hint

_PARTS = ("data_preprocessor", "backbone", "neck", "bbox_head", "train_cfg")
_FETCHING_KEYS = ("pretrained", "_scope_")
# The classes that a config may name. Those of other packages read files, fetch models or evaluate text.
_LAYER_PACKAGES = (
    *(f"mmdet.models.{name}." for name in ("backbones", "necks", "dense_heads", "losses", "layers", "task_modules")),
    *("mmcv.cnn.bricks.", "mmcv.ops.", "torch.nn."),
)
_INITIALIZERS = {"Constant", "Normal", "TruncNormal", "Uniform", "Xavier", "Kaiming", "Caffe2Xavier"}
_EXCEPTED_MODULES = (".tracking.", "vlfusion", "grounding")
_SCALABLE_NECKS = ("FPN", "YOLOXPAFPN", "CSPNeXtPAFPN")
_WIDTH, _DEPTH = 64, 1  # of a neck and head that a CPU can fit in a minute


@cache
def library() -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about what newer releases of torch deprecate
            import mmcv

            # mmdet 3.3.0 was released before mmcv 2.2.0, and refuses it for its number alone.
            version = mmcv.__version__
            mmcv.__version__ = "2.1.0" if version == "2.2.0" else version
            try:
                import mmdet.models
            finally:
                mmcv.__version__ = version
    except (ImportError, AssertionError) as error:
        raise InputError(
            f"This template needs mmdet and mmcv, which cannot be imported ({error}). They need an environment of "
            "their own: run `.ci/create-mmdet-env.sh FOLDER` in the folder with the source of otx, or, where mmcv "
            'is installed, `pip install ".[mmdet]"`.'
        ) from error
    warnings.filterwarnings("ignore", module=r"mmdet\.")  # it warns about its own use of deprecated names
    warnings.filterwarnings("ignore", message=r"torch\.meshgrid")
    return mmdet


def read_config(name: str, strides: Sequence[int] = ()) -> dict[str, Any]:
    """The `model` section. A Python config is a program, so only those that ship with mmdet are run.

    With the `strides` of a timm backbone's maps, those configs are also scaled down. A user's file stays as written.
    """
    folder = Path(library().__path__[0]) / ".mim" / "configs"
    shipped = {path.relative_to(folder).as_posix(): path for path in folder.glob("*/*.py")}
    if name in shipped:
        from mmengine import Config

        config = Config.fromfile(shipped[name], import_custom_modules=False).to_dict()
    elif not Path(name).is_file():
        raise InputError(
            f"model.config: '{name}' is neither a file nor a config of mmdet. {nearest_hint(name, shipped)}"
        )
    elif name.endswith(".py"):
        raise InputError(
            f"model.config: {name} is a program, and otx runs none from its settings. Convert it, and name the result: "
            f"python -c \"from mmengine import Config; Config.fromfile('{name}').dump('config.json')\""
        )
    else:
        try:
            config = (json.loads if name.endswith(".json") else yaml.safe_load)(Path(name).read_bytes())
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(f"model.config: {name} is not valid JSON or YAML: {error}") from error
    model = config.get("model") if isinstance(config, dict) else None
    if not isinstance(model, dict) or not all(model.get(part) for part in ("backbone", "neck", "bbox_head")):
        raise InputError(
            f"model.config: {name} has no `model` with a backbone, a neck and a bbox_head. "
            "Name a single-stage detector, such as ATSS, YOLOX, RTMDet, RetinaNet or FCOS."
        )
    model = {part: model.get(part) or {} for part in _PARTS}
    if strides and name in shipped and isinstance(model["neck"], dict) and model["neck"]["type"] in _SCALABLE_NECKS:
        _scale_down(model, strides)
    return model


def _scale_down(model: dict[str, Any], strides: Sequence[int]) -> None:
    neck, head = model["neck"], model["bbox_head"]
    neck.pop("start_level", None)
    neck.update(in_channels=[_WIDTH] * len(strides), out_channels=_WIDTH)
    head.update(in_channels=_WIDTH, feat_channels=_WIDTH, stacked_convs=_DEPTH)
    levels = range(neck.get("num_outs", len(strides)))
    head.get("anchor_generator", head)["strides"] = [strides[0] * 2**level for level in levels]
    # YOLOX's neck is as wide as its inputs, and an FPN has no norm to even out a frozen backbone's channels.
    mapper = {"type": "ChannelMapper", "kernel_size": 1, "norm_cfg": {"type": "BN"}, "act_cfg": None}
    model["mappers"] = [mapper | {"in_channels": neck["in_channels"], "out_channels": _WIDTH}]


def build_layers(config: object, initialized: bool) -> Any:
    """One part of a detector. Needs no network, and runs only the code of mmdet's own layers."""
    library()
    from mmdet.registry import MODELS
    from mmengine import ConfigDict, DefaultScope

    config = ConfigDict(part=_sanitize(config, initialized, _layer_names())).part
    try:
        with DefaultScope.overwrite_default_scope("mmdet"):
            layers = MODELS.build(config)
            if initialized:
                layers._dump_init_info = lambda: None  # it prints a line for every weight
                layers.init_weights()
    except Exception as error:  # mmdet checks its arguments by assertions, or not at all
        raise InputError(f"mmdet cannot build this detector: {error!r}. Check model.config_overrides.") from error
    return layers


def _sanitize(section: object, initialized: bool, types: Collection[str]) -> object:
    """Without the checkpoints that a config would fetch, and without norms that need a GPU process group."""
    if isinstance(section, list):
        return [_sanitize(entry, initialized, types) for entry in section]
    if not isinstance(section, dict):
        return section
    if section.get("type") == "SyncBN":
        section = section | {"type": "BN"}
    if "type" in section and (name := str(section["type"])) not in types:
        raise InputError(f"The mmdet config names '{name}', which is not one of mmdet's layers, losses or assigners.")
    return {
        key: _sanitize(value, initialized, _INITIALIZERS if key == "init_cfg" else types)
        for key, value in section.items()
        if key not in _FETCHING_KEYS and (key != "init_cfg" or (initialized and "checkpoint" not in json.dumps(value)))
    }


@cache
def _layer_names() -> frozenset[str]:
    """A registry takes a name that it does not know for a module to import, so names are checked first."""
    from mmdet.registry import MODELS, TASK_UTILS

    registries = (MODELS.parent, TASK_UTILS.parent, MODELS, TASK_UTILS)
    modules = {name: built.__module__ for registry in registries for name, built in registry.module_dict.items()}
    return frozenset(
        name
        for name, module in modules.items()
        if module.startswith(_LAYER_PACKAGES) and not any(word in module for word in _EXCEPTED_MODULES)
    )
