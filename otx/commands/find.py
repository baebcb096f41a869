"""`otx find`: the installed templates and backbones."""

import json
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from otx.api.entities.model_template import ModelStatus
from otx.api.errors import InputError
from otx.api.templates import installed_templates, parse_task_type
from otx.api.utils.values import JsonObject
from otx.exporting.deployment.licences import timm_licence

FIGURES_FILE = Path(__file__).with_name("template_figures.json")  # written by benchmarks/template_figures.py
FIGURES = ("input_size", "parameters", "gflops", "int8_size_bytes")
_LIBRARIES = ("otx", "timm", "mmcls", "mmdet", "mmseg", "torchvision", "pytorchcv")  # what OTX 1.6 took here


def find(*, task: str | None = None, backbone: Sequence[str] | str | None = None) -> list[JsonObject]:
    """List the installed templates, or the backbones. A figure that was not measured for a template is None.

    A template whose `model_status` is DEPRECATED is left out. It can still be named, and its models open.

    Args:
        task: Only the templates of this task.
        backbone: List the backbones whose names contain one of these texts.
    """
    wanted = None if task is None else parse_task_type(str(task))
    if backbone is not None and wanted:
        raise InputError("Backbones are not listed by task. Leave out --task.")
    if backbone is not None:
        return _list_backbones([backbone] if isinstance(backbone, str) else backbone)
    measured = json.loads(FIGURES_FILE.read_bytes())["templates"]
    return [
        {
            "id": template.model_template_id,
            "name": template.name,
            "task_type": template.task_type.name,
            "category": template.model_category.name,
            "path": template.model_template_path,
            "weights_licence": template.weights_licence,
            "default": template.is_default_for_task,
            "summary": template.summary,
            "extra": template.extra or None,
        }
        | dict.fromkeys(FIGURES)
        | measured.get(template.model_template_id, {})
        for template in installed_templates()
        if wanted in (None, template.task_type) and template.model_status != ModelStatus.DEPRECATED
    ]


def _list_backbones(texts: Sequence[str]) -> list[dict[str, object]]:
    import timm

    from otx.algorithms.common.backbones import DINOV2

    licences = dict.fromkeys(DINOV2, "apache-2.0")
    for name in timm.list_pretrained():
        licences[name] = timm_licence(name, getattr(timm.get_pretrained_cfg(name), "license", None))
    patterns = [f"*{text.lower()}*" for text in texts if text.lower() not in _LIBRARIES] or ["*"]
    return [
        {"name": name, "weights_licence": licence}
        for name, licence in licences.items()
        if any(fnmatch(name, pattern) for pattern in patterns)
    ]
