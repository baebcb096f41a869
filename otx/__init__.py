"""From a folder of labelled images to a small, fast model on an edge device.

Each command is a function. An argument that a function does not describe means the same everywhere:

    template: A template's id, name or path. Default: the model's own.
    load_weights: A .pth, .xml, .onnx or .zip file, a command's output folder, or a URL.
    input: An image, a folder, a video, a camera's number, or an rtsp:// or http:// address.
    task: Such as classification or detection. Default: detected from the data.
    train_data_roots: Training data: a whole dataset or one subset's folder; several with commas between them.
    val_data_roots: Validation data. Default: the dataset's own, else a split.
    test_data_roots: Test data: a whole dataset or one subset's folder; several with commas between them.
    train_ann_files: COCO annotations to use for training.
    val_ann_files: COCO annotations to use for validation.
    test_ann_files: COCO annotations to use for testing.
    data: A data.yaml that names the data roots.
    skip_unlabeled_images: Leave out the images that have no annotation file, which are otherwise background.
    skip_unknown_classes: Leave out the examples of classes that the model lacks, which are otherwise an error.
    include_training_images: Also score the images that the model learned.
    max_frames: Stop after this many frames or images.
    frame_step: Use one frame in this many, of a video or a stream.
    reconnect: For how many seconds to try again after losing a camera or a stream.
    device: Where the model runs: its runtime's name for a device, such as GPU, AUTO or CUDA.
    output: Where to write. Default: a dated folder under outputs/.
    workspace: Default: the current folder, if it is one.
    force: Replace this command's earlier results.
    params: Parameters of inference, by dotted name.
    progress: Gets the events of `otx.training.events`.
"""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING

from otx.api import __version__ as __version__

if TYPE_CHECKING:
    from otx.api.plugins import add_code_directory as add_code_directory
    from otx.cluster.jobs import jobs as jobs
    from otx.commands.benchmark import benchmark as benchmark
    from otx.commands.build import build as build
    from otx.commands.calibrate import calibrate as calibrate
    from otx.commands.check import check as check
    from otx.commands.compare import compare as compare
    from otx.commands.convert import convert as convert
    from otx.commands.demo import demo as demo
    from otx.commands.drift import drift as drift
    from otx.commands.evaluate import evaluate as evaluate
    from otx.commands.evaluate import write_report as write_report
    from otx.commands.explain import explain as explain
    from otx.commands.export import deploy as deploy
    from otx.commands.export import export as export
    from otx.commands.find import find as find
    from otx.commands.optimize import optimize as optimize
    from otx.commands.parameters import check_parameters as check_parameters
    from otx.commands.predict import predict as predict
    from otx.commands.quickstart import quickstart as quickstart
    from otx.commands.runs import runs as runs
    from otx.commands.select import select as select
    from otx.commands.serve import serve as serve
    from otx.commands.train import train as train
    from otx.experiments.models import load as load
    from otx.experiments.run.tuning import cross_validate as cross_validate
    from otx.experiments.run.tuning import run_hpo as run_hpo

    eval = evaluate

# These libraries report usage unless told not to, and read the switch when they are imported.
for _switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # timm imports it wherever it is installed

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Each function is imported on first use, so that only those that need torch pay for it. It is in the module
# of its name in otx.commands, unless this names another.
_ELSEWHERE = {
    "add_code_directory": "api.plugins",
    "check_parameters": "commands.parameters",
    "cross_validate": "experiments.run.tuning",
    "deploy": "commands.export",
    "jobs": "cluster.jobs",
    "load": "experiments.models",
    "run_hpo": "experiments.run.tuning",
    "write_report": "commands.evaluate",
}
__all__ = [*_ELSEWHERE, "quickstart", "find", "select", "check", "convert", "build", "train", "runs"]
__all__ += ["benchmark", "calibrate", "compare", "drift", "evaluate", "explain"]  # `eval` would hide the built-in
__all__ += ["demo", "export", "optimize", "predict", "serve"]


def __getattr__(name: str) -> object:
    function = "evaluate" if name == "eval" else name
    if function not in __all__:
        raise AttributeError(f"module 'otx' has no attribute '{name}'")
    return getattr(import_module("otx." + _ELSEWHERE.get(function, f"commands.{function}")), function)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__, "eval"])
