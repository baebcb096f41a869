"""Every family trains as it would on a GPU under NCCL: on another device than the CPU, with each collective checked."""

import numpy as np
import pytest
import torch
from torch import distributed

import otx
from otx.runtime.media.images import write_picture
from otx.testing.bench import Bench
from otx.training.devices import Devices
from otx.training.distributed import launch
from otx.training.distributed.group import enforcing_nccl_rules
from otx.training.ranks import Ranks
from tests.support import quick
from tests.test_contract import ON_A_TINY_NETWORK, quick_parameters
from tests.training.other_device import OTHER, OtherDevice, is_on_other

BRIEF = {"learning_parameters.head_steps": 2, "learning_parameters.train_fraction": 0.1}
ONE_PASS = ("padim", "patchcore", "zero-shot")


class InAGroup(Ranks):
    is_alone = False  # so it makes every collective call, though it is the only rank


@pytest.fixture
def other_device(monkeypatch):
    monkeypatch.setattr(Devices, "of_rank", lambda self, local_rank=0: OTHER)
    monkeypatch.setattr(launch, "Ranks", InAGroup)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with enforcing_nccl_rules(OTHER, distributed.HashStore()), OtherDevice():
            yield
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("template", ON_A_TINY_NETWORK)
def test_a_family_steps_validates_and_resumes_from_its_checkpoint(other_device, template, tmp_path):
    has_gradients = not template.endswith(ONE_PASS)
    params = quick_parameters(template) | (BRIEF | {"learning_parameters.num_iters": 2} if has_gradients else {})
    data = Bench(template, {}, tmp_path).data
    run = otx.train(template, train_data_roots=data, output=tmp_path / "run", params=params)
    if has_gradients:
        run = otx.train(resume_from=run.output, params={"learning_parameters.num_iters": 3})
    assert len(run.metrics["epochs"]) == (3 if has_gradients else 1)
    assert run.metrics["validation"]


def test_a_rank_that_makes_another_call_than_the_first_fails(other_device):
    (store := distributed.HashStore()).set("call-0", "barrier")
    with enforcing_nccl_rules(OTHER, store), pytest.raises(ValueError, match="where another calls barrier"):
        distributed.all_reduce(torch.ones(1, device=OTHER))


def test_self_supervision_pseudo_labels_and_replay(other_device, colours, tmp_path):
    params = quick() | BRIEF
    adapted = otx.train(
        train_type="Selfsupervised", train_data_roots=colours / "train", output=tmp_path / "adapted", params=params
    )
    assert len(adapted.metrics["epochs"]) == 2
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (4, 40, 56, 3), np.uint8)):
        write_picture(tmp_path / "unlabeled" / f"{number}.png", pixels)
    first = otx.train(
        "ConvNeXt-Atto",
        train_data_roots=colours / "train",
        val_data_roots=colours / "val",
        unlabeled_data_roots=tmp_path / "unlabeled",
        output=tmp_path / "first",
        params=params,
    )
    assert is_on_other(next(otx.load(first).learner.parameters()))
    fewer = tmp_path / "fewer"
    for number, pixels in enumerate(np.random.default_rng(1).integers(0, 255, (12, 40, 56, 3), np.uint8)):
        write_picture(fewer / ("grün", "new")[number % 2] / f"{number}.png", pixels)
    second = otx.train(load_weights=first, train_data_roots=fewer, output=tmp_path / "second", params=BRIEF)
    assert "would forget" in second.metrics["stop_reason"]


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (lambda there: there + torch.ones(2, 3), "on the CPU"),
        (lambda there: torch.cat([there.cpu(), there]), "on the CPU"),
        (lambda there: torch.ones(2, 3)[there > 0], "on the CPU"),
        (lambda there: torch.zeros(()).add_(there.sum()), "on the CPU"),
        (lambda there: torch.nn.Linear(3, 1)(there), "on the CPU"),
        (lambda there: (there * 2).numpy(), "cannot become an array"),
        (lambda there: distributed.all_reduce(there.cpu()), "is on cpu, and the rank on cpu:1"),
        (lambda there: distributed.broadcast(there.T, 0), "is not contiguous"),
        (lambda there: distributed.all_gather([there.T], there), "is not contiguous"),
    ],
)
def test_what_a_gpu_or_nccl_refuses_fails_here_too(other_device, mistake, phrase):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=phrase):
        mistake(torch.ones(2, 3).to(OTHER))
