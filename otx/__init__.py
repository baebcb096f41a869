"""From a folder of labelled images to a small, fast model on an edge device."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otx.api.plugins import add_code_directory as add_code_directory
    from otx.experiments.building import build as build
    from otx.experiments.checking import check as check
    from otx.experiments.demo import demo as demo
    from otx.experiments.deploying import deploy as deploy
    from otx.experiments.evaluating import evaluate as evaluate
    from otx.experiments.explaining import explain as explain
    from otx.experiments.exporting import export as export
    from otx.experiments.finding import find as find
    from otx.experiments.jobs.managing import jobs as jobs
    from otx.experiments.models import load as load
    from otx.experiments.optimizing import optimize as optimize
    from otx.experiments.predicting import predict as predict
    from otx.experiments.quickstart import quickstart as quickstart
    from otx.experiments.runs import runs as runs
    from otx.experiments.training import train as train

    eval = evaluate

__version__ = "0.1.0"

# These libraries report usage unless told not to, and read the switch when they are imported.
for _switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # timm imports it wherever it is installed

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Each function is imported on first use, so that only those that need torch pay for it.
_MODULES = {
    "add_code_directory": "api.plugins",
    "build": "experiments.building",
    "check": "experiments.checking",
    "demo": "experiments.demo",
    "deploy": "experiments.deploying",
    "evaluate": "experiments.evaluating",
    "explain": "experiments.explaining",
    "export": "experiments.exporting",
    "find": "experiments.finding",
    "jobs": "experiments.jobs.managing",
    "load": "experiments.models",
    "optimize": "experiments.optimizing",
    "predict": "experiments.predicting",
    "quickstart": "experiments.quickstart",
    "runs": "experiments.runs",
    "train": "experiments.training",
}
__all__ = list(_MODULES)  # without `eval`, which would hide the built-in


def __getattr__(name: str) -> object:
    function = "evaluate" if name == "eval" else name
    if function not in _MODULES:
        raise AttributeError(f"module 'otx' has no attribute '{name}'")
    return getattr(import_module(f"otx.{_MODULES[function]}"), function)


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES, "eval"])
