"""What only a GPU does. `tox -e gpu` runs these, and the tests of every task family, on one."""

import os

import numpy as np
import torch
import yaml

import otx
from otx.testing.distributed import in_ranks
from otx.training import optimizer
from otx.training.validation import TorchGraph
from tests.support import last_state, needs_gpu, python
from tests.training import odd_tasks

pytestmark = needs_gpu
GPU = torch.device("cuda", 0)


def test_a_run_takes_the_gpu_unasked_and_goes_on_where_there_is_none(train):
    run = train(flags={"track_resource_usage": "all"})
    assert otx.load(run).device == GPU
    assert run.metrics["validation"]["Accuracy"] == 1
    usage = yaml.safe_load(next(run.output.rglob("resource_usage.yaml")).read_text())
    assert float(usage["gpu"]["gpu_0"]["max_mem"].removesuffix(" GiB")) > 0
    code = """if True:
        import sys, otx
        run = otx.train(resume_from=sys.argv[1], params={"learning_parameters.num_iters": 3})
        print(otx.load(run).device, len(run.metrics["epochs"]))"""
    assert python(code, run.output, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).stdout.split() == ["cpu", "3"]


def test_a_run_from_a_cpu_goes_on_on_the_gpu(train):
    run = train(flags={"processes": 1})
    resumed = otx.train(resume_from=run.output, gpus="0", params={"learning_parameters.num_iters": 4})
    assert [epoch["validation"]["Accuracy"] for epoch in resumed.metrics["epochs"]] == [1] * 4


def test_float16_lowers_its_loss_scale_for_each_skipped_step(train, monkeypatch):
    monkeypatch.setattr(optimizer, "half_precision_type", lambda device: torch.float16)  # as before Ampere
    run = train(odd_tasks.SometimesNan)
    saved = last_state(run.output)
    assert saved["fine_tuning"]["optimizer"]["scaler"]["scale"] == 1024 / 4  # two steps of six
    assert all(weight.isfinite().all() for weight in saved["weights"].values())
    assert run.metrics["validation"]["Accuracy"] == 1


def test_a_batch_beyond_the_share_of_memory_is_split(train, caplog):
    torch.cuda.empty_cache()
    share = (torch.cuda.memory_reserved() + 1.5 * 2**30) / torch.cuda.get_device_properties(0).total_memory
    train(odd_tasks.TakesHalfAGibibyteEach, gpu_memory_fraction=share)
    assert "each batch of 4 now runs in 2 parts" in caplog.text
    assert torch.cuda.get_per_process_memory_fraction(GPU) == 1


def test_a_graph_gives_the_numbers_of_the_cpu_and_leaves_the_switches_of_its_host():
    class Wide(torch.nn.Conv2d):
        def forward(self, image):
            return {"map": super().forward(image)}

    inputs = {"image": np.random.default_rng(0).normal(size=(8, 256, 32, 32)).astype(np.float32)}
    module, before = Wide(256, 256, 3), torch.backends.cudnn.allow_tf32
    expected = TorchGraph(module, torch.device("cpu"))(inputs)["map"]
    assert np.abs(TorchGraph(module.to(GPU), GPU)(inputs)["map"] - expected).max() < 1e-4  # TF32 is off by 1e-3
    assert torch.backends.cudnn.allow_tf32 == before


@in_ranks(1, 2, gpus=True)
def test_ranks_agree_through_nccl(ranks):
    assert torch.distributed.get_backend() == "nccl"
    summed = torch.ones(2, device=ranks.device)
    torch.distributed.all_reduce(summed)
    assert summed.tolist() == ranks.all_reduce_sum(torch.ones(2)).tolist() == [ranks.size] * 2
    assert ranks.gather(ranks.rank) == list(range(ranks.size))
