"""What training chooses from the machine. The machine's answers are given, as no one machine has them all."""

import pytest
import torch

import otx
from otx.testing.bench import Bench
from otx.training import hardware, head_warmup, optimizer
from otx.training.hardware import half_precision_type
from otx.training.parameters import TrainerParameters
from tests.support import python, quick, read_json


@pytest.mark.parametrize(
    ("device", "cpus", "ranks", "settings", "threads"),
    [
        ("cpu", 16, 1, {}, 2),
        ("cuda", 16, 4, {}, 4),
        ("cuda", 64, 1, {}, 8),
        ("cuda", 1, 2, {}, 2),
        ("cuda", 16, 1, {"num_workers": 0}, 0),
        ("cuda", 16, 1, {"num_workers": 12}, 12),
        ("cuda", 16, 1, {"auto_num_workers": False}, 2),
    ],
)
def test_loaders_take_the_cores_beside_a_gpu(monkeypatch, device, cpus, ranks, settings, threads):
    monkeypatch.setattr(hardware, "usable_cpus", lambda: cpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert hardware.loader_threads(TrainerParameters(**settings), torch.device(device)) == threads


def test_torch_keeps_to_a_containers_limit_and_gets_its_threads_back(monkeypatch):
    monkeypatch.setattr(hardware, "usable_cpus", lambda: 1)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with hardware.within_cpu_limit():
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("native", "allowed", "expected"), [(True, "AVX512", torch.bfloat16), (False, "AVX512", None), (True, "AVX2", None)]
)
def test_a_cpu_uses_bfloat16_only_with_instructions_for_it(monkeypatch, native, allowed, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: allowed)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": native}, raising=False)
    assert half_precision_type(torch.device("cpu")) is expected


def test_bfloat16_learns_as_fp32_does_and_can_be_turned_off(monkeypatch, colours, tmp_path):
    for module in (head_warmup, optimizer):
        monkeypatch.setattr(module, "half_precision_type", lambda device: torch.bfloat16)
    half, full = (
        otx.train(
            "ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / str(on), params=quick(mixed_precision=on)
        )
        for on in (True, False)
    )
    for one, other in zip(half.metrics["epochs"], full.metrics["epochs"], strict=True):
        assert one["losses"] != other["losses"]
        assert one["losses"] == pytest.approx(other["losses"], rel=0.05)
    assert half.metrics["validation"]["Accuracy"] == 1


def test_bfloat16_training_does_not_depend_on_autocast_in_other_threads(monkeypatch, tmp_path):
    """A detection head uses each weight on several levels. Any thread that leaves autocast empties torch's cache."""
    monkeypatch.setattr(optimizer, "half_precision_type", lambda device: torch.bfloat16)
    bench = Bench("detection-resnet18", quick(num_iters=1, head_steps=4), tmp_path)
    alone = bench.train("alone")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: torch.clear_autocast_cache()):
        disturbed = bench.train("disturbed")
    one, other = (read_json(run / "metrics.json")["epochs"][0]["losses"] for run in (alone, disturbed))
    assert one == other


def test_the_switches_for_a_gpu_agree_with_each_other_and_are_put_back():
    """torch cannot undo a host's choice, so each is made in a fork of one fresh interpreter."""
    code = """if True:
        import os, sys, torch
        import torch._inductor.config  # which the first switch would import in each fork
        from torch.backends import cudnn
        from otx.training.hardware import without_tf32
        from otx.training.seeding import deterministic_kernels

        def switches():
            try:
                older = cudnn.allow_tf32
            except RuntimeError:
                older = "unreadable"
            return older, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark, cudnn.deterministic

        for choice in sys.argv[1:]:
            if os.fork():
                os.wait()
                continue
            exec(choice)
            before, gpu = switches(), torch.device("cuda")
            with deterministic_kernels(gpu, True):
                assert switches() == (*before[:3], False, True), switches()
                with without_tf32(gpu):
                    assert switches()[:2] == (before[0] == "unreadable" and before[0], "ieee"), switches()
            print(switches() == before, torch.are_deterministic_algorithms_enabled(), flush=True)
            os._exit(0)"""
    choices = ["pass", "cudnn.allow_tf32 = False", "cudnn.conv.fp32_precision = 'ieee'", "cudnn.benchmark = True"]
    done = python(code, *choices)
    assert done.stdout.splitlines() == ["True False"] * len(choices), done.stderr
