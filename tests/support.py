"""What tests of several folders share."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[1]
SHARED = REPO.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared, with the real datasets, is absent")
needs_gpu = pytest.mark.skipif(not os.environ.get("OTX_TEST_GPU"), reason="run by `tox -e gpu`")
WHOLE_CONTRACT = bool(os.environ.get("OTX_WHOLE_CONTRACT"))
whole_contract_only = pytest.mark.skipif(not WHOLE_CONTRACT, reason="left to `tox -e contract`")
OTX = [sys.executable, "-m", "otx"]

_FOLDER = tempfile.TemporaryDirectory(prefix="tiny-backbone-")


def in_whole_contract(*values):
    """A test's case whose code its other cases cover, and which takes too long for each commit."""
    return pytest.param(*values, marks=whole_contract_only)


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


@cache
def tiny_sam():
    """Parameters for a real SAM 2 of a few thousand weights, as a checkpoint folder."""
    import torch
    from transformers import Sam2Config, Sam2Model

    hiera = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "window_size_per_stage": [4, 4, 4, 2],
        "global_attention_blocks": [],
        "initializer_range": 0.2,
    }
    config = Sam2Config(
        vision_config={"backbone_config": hiera, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32},
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
        initializer_range=0.2,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        Sam2Model(config).save_pretrained(f"{_FOLDER.name}/sam")
    return {
        "model.pretrained_weights": f"{_FOLDER.name}/sam",
        "model.input_scale": 96,
        "learning_parameters.head_steps": 20,
        "learning_parameters.head_learning_rate": 0.003,
    }


def quick(**learning):
    """The parameters of a quick run, with these learning parameters."""
    return tiny_backbone() | {
        f"learning_parameters.{key}": value for key, value in ({"num_iters": 2} | learning).items()
    }


def as_words(params):
    return ["params", *(word for key, value in params.items() for word in (f"--{key}", str(value)))]


def last_state(folder):
    """What a run's checkpoint holds beside the best model."""
    from otx.training.checkpoints import load_checkpoint

    return load_checkpoint(Path(folder, "checkpoints/last.pth"))[1]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def python(code, *words, **options):
    """Run code in a fresh interpreter and return its result."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def in_model_api(path):
    """An export in openvino-model-api, computing in FP32 as otx does. Left alone, it picks bfloat16 on some CPUs."""
    from model_api.adapters import OpenvinoAdapter, create_core
    from model_api.models import Model

    options = {"INFERENCE_PRECISION_HINT": "f32"}
    return Model.create_model(OpenvinoAdapter(create_core(), str(path), device="CPU", plugin_config=options))
