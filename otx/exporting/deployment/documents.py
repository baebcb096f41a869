"""The README and the model card of a deployment package."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from otx.api.errors import REQUIREMENTS
from otx.api.parameters import flatten, values_of
from otx.api.templates import installed_template, installed_templates, shipped_folder
from otx.exporting.deployment.licences import library_licence, notes_on, timm_licence
from otx.exporting.deployment.sources import FOR_THE_SERVER
from otx.runtime.model_metadata import ModelSpec

_README = """# {name}

A model for {task}, with the code that runs it. It needs Python 3.11 or later, and no torch.

```bash
cd python
python3 -m venv .venv && . .venv/bin/activate
pip install -r requirements.txt
python demo.py --input IMAGES --output OUT{prompts}
```

`--input` is {inputs}. `OUT` gets the `predictions.json` that `otx predict` would write, and
annotated pictures under `pictures/`. `python demo.py --benchmark` times the model on this machine, and `--help` lists
the other flags.

`python serve.py` answers over HTTP, with `counts` by label. Try it at http://127.0.0.1:8000/, or with
`curl --data-binary @FILE http://127.0.0.1:8000/predict`. `/openapi.json` lists the routes and their options. For other
machines add `--host 0.0.0.0 --token-file FILE`, and have them send `Authorization: Bearer TOKEN`. It has no TLS.

From a program in `python/`:

```python
from demo import load

load().predict({arguments})
```

| Path | Holds |
|---|---|
| `MODEL_CARD.md` | Labels, preprocessing, thresholds, scores and the weights' licence |
| `model/` | The graphs, their labels, and in `config.json` a copy of what they state about themselves |
| `python/otx/` | The pre- and post-processing that the model was validated with, under `python/LICENSE` |

## Libraries and their licences

| Library | Needed for | Licence |
|---|---|---|
{libraries}

Those with a `pip install` are not in `requirements.txt`. What a wheel bundles is given for x86-64 Linux. Other
systems' wheels differ, and may hold GPL code; each installs its licence texts in its `.dist-info` folder.
"""
_OPTIONAL = {"av": "Videos and streams", "pillow_heif": "HEIC images"}
CPP_README = """
## C++

`cpp/main.cpp` runs `{model}`, whose graph holds the resizing, suppression and thresholds. It needs CMake, a
C++17 compiler, libjpeg and libpng (`libjpeg-dev` and `libpng-dev` on Debian), and OpenVINO. With pip's OpenVINO:

```bash
cd cpp
cmake -B build -DOpenVINO_DIR="$(python -c 'import openvino.utils as u; print(u.get_cmake_path())')"
cmake --build build
build/predict {model} a.jpg b.png --device CPU
```

Each line is one answer: the file, a label and its score, then any box as x1, y1, x2, y2, any mask's area,
and x, y and the score of any keypoints.
Semantic segmentation prints the area of each class, and an anomaly model its score, of which above 0.5 is anomalous.
"""
_AVERAGING = (
    "Unless it is tiled, an 8-bit image above a megapixel whose sides are both at least 8, or else 4, times as long is "
    "first reduced by that factor, to the means of its blocks."
)
_CLIP_INPUTS = "a video, or a folder of videos or of frames"
_PROMPTS = '"a.jpg", prompts=[{"bbox": [10, 20, 100, 90]}, {"points": [[40, 60]]}]'
_PREPROCESSING = re.compile(r"channel_order|value_range|input_size|resize_type|pad_value|intensity_|tile|clip_|frame_")
_VIDEO_NETWORKS = ("r3d_18", "mc3_18")  # torchvision's, beside the one that has templates


def readme(spec: ModelSpec, requirements: Sequence[str]) -> str:
    uses = {name: "`serve.py`" if name in FOR_THE_SERVER else "Every run" for name in requirements}
    for module, use in _OPTIONAL.items():
        uses.setdefault(module.replace("_", "-"), f'{use}: `pip install "{REQUIREMENTS[module]}"`')
    pipeline, task = spec.pipeline, _task(spec)
    takes_clips = bool(pipeline.window)
    return _README.format(
        name=_text(spec.template.name),
        task=task,
        libraries="\n".join(f"| {name} | {use} | {library_licence(name)} |" for name, use in uses.items()),
        prompts=" --prompts PROMPTS.json" * pipeline.needs_prompts,
        inputs=_CLIP_INPUTS if takes_clips else "an image, a folder, a video or a stream",
        arguments=_PROMPTS if pipeline.needs_prompts else '"a.mp4"' if takes_clips else '"a.jpg"',
    )


def model_card(spec: ModelSpec) -> str:
    metadata, pipeline = spec.metadata, spec.pipeline
    info = pipeline.export_spec().metadata(metadata.graphs[0], spec.schema)
    facts = {"Task": _task(spec), "Template": metadata.template_id, "Precision": metadata.precision}
    thresholds: dict[str, object] = {key: value for key, value in info.items() if "threshold" in key}
    thresholds |= {f"for {name}": value for name, value in pipeline.class_thresholds.items()}
    sections = {
        "Model": _table("Fact", facts | {"Trained with": f"otx {metadata.otx_version}"}),
        "Labels": _table("Index", dict(enumerate(pipeline.reported_labels())), "Name"),
        "Preprocessing": "Images are turned upright and resized bilinearly to `input_size` (height, width). "
        + (_AVERAGING if pipeline.antialias else "There is no antialiasing.")
        + " The graph normalises.\n\n"
        + _table("Setting", {key: value for key, value in info.items() if _PREPROCESSING.match(key)}),
        "Thresholds": _table("Threshold", thresholds or {"confidence_threshold": pipeline.threshold}),
        "Scores": "From 0 to 1, on the validation data that also chose the model and its thresholds, so new data may "
        "score lower. Parameters that were changed later do not show in them.\n\n"
        + _table("Metric", {name: f"{value:.4f}" for name, value in metadata.validation.items()}),
        "Licence of the weights": _licence(spec),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    return f"# Model card: {_text(spec.template.name)}\n{body}"


def _licence(spec: ModelSpec) -> str:
    """A template's licence is that of its own weights, and says nothing of others."""
    used = flatten(values_of(spec.settings))
    usual = flatten(values_of(spec.template.default_settings()))
    backbone, own_weights = used.get("model.backbone", spec.template.name), used.get("model.pretrained_weights")
    if not used.get("model.pretrained", True):
        origin = "Training used no pretrained weights."
    elif own_weights and own_weights != usual["model.pretrained_weights"]:
        origin = (
            f"Training started from weights that were given as {_text(Path(own_weights).name)}. Their licence is "
            "not known here: ask their publisher, also about the terms of the data that they were trained on."
        )
    else:
        is_usual = backbone == usual.get("model.backbone", backbone)
        licence = (spec.template.weights_licence or "not stated") if is_usual else _licence_of_backbone(backbone)
        origin = f"Training started from the pretrained weights of {_text(backbone)}. Their licence: {_text(licence)}."
        origin = " ".join([origin, *notes_on(licence)])
    return f"{origin} The terms of the training data, and of any model that training went on from, apply as well."


def _licence_of_backbone(backbone: str) -> str:
    """Deploying must not import timm, which imports torch. A shipped template may have the same weights."""
    for template in installed_templates():
        is_shipped = Path(template.model_template_path).is_relative_to(shipped_folder())
        if is_shipped and template.default_settings().model.backbone == backbone:
            return template.weights_licence
    if backbone in _VIDEO_NETWORKS:
        return installed_template("action-classification-r2plus1d").weights_licence
    return timm_licence(backbone, "that of their publisher (for a timm model, see otx find --backbone)")


def _task(spec: ModelSpec) -> str:
    return str(spec.template.task_type).lower().replace("_", " ")


def _table(key: str, rows: Mapping[Any, object], value: str = "Value") -> str:
    lines = [f"| {key} | {value} |", "|---|---|", *(f"| {_text(name)} | {_text(rows[name])} |" for name in rows)]
    return "\n".join(lines) if rows else "There are none."


def _text(value: object) -> str:
    """A user's name stays text in Markdown."""
    escaped = re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(value))
    return re.sub(r"[\x00-\x1f]", " ", escaped)
