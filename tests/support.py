"""What tests of several folders share."""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[1]
SHARED = REPO.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared, with the real datasets, is absent")
OTX = [sys.executable, "-m", "otx"]

_FOLDER = tempfile.TemporaryDirectory(prefix="tiny-backbone-")


@cache
def tiny_backbone():
    """Parameters for a real timm network of a few thousand weights, "pretrained" at random so that both stages run."""
    import timm
    import torch

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), f"{_FOLDER.name}/tiny.pth")
    return {
        "model.backbone": "test_resnet",
        "model.pretrained_weights": f"{_FOLDER.name}/tiny.pth",
        "model.input_scale": 64,
        "learning_parameters.head_steps": 30,
        "learning_parameters.head_batch_size": 8,
        "learning_parameters.batch_size": 4,
    }


def quick(**learning):
    """The parameters of a quick run, with these learning parameters."""
    return tiny_backbone() | {
        f"learning_parameters.{key}": value for key, value in ({"num_iters": 2} | learning).items()
    }


def as_words(params):
    return ["params", *(word for key, value in params.items() for word in (f"--{key}", str(value)))]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def python(code, *words, **options):
    """Run code in a fresh interpreter and return its result."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done
