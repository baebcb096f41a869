"""Two nodes that share one GPU. NCCL refuses that on one host, so each is told that it is a host of its own."""

import pytest
import torch

import otx
from otx.data.loading import load_training_data
from otx.testing.bench import Bench
from tests.cluster.commands import ENDLESS, free_port, train_words
from tests.support import OTX, as_words, last_state, needs_gpu, read_json
from tests.test_contract import ON_A_TINY_NETWORK, quick_parameters

pytestmark = needs_gpu


@pytest.fixture
def two_nodes(start):
    def run(*words):
        place = ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--world-size", 2, "--gpus", 0]
        links = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "TORCH_DIST_TIMEOUT": "120"}
        return [
            start(*OTX, words[0], *place, "--base-rank", node, *words[1:], NCCL_HOSTID=f"node{node}", **links)
            for node in range(2)
        ]

    return run


def finish(commands, status=0):
    assert [each.status() for each in commands] == [status] * 2, "".join(each.said for each in commands)


@pytest.mark.parametrize("template", ON_A_TINY_NETWORK)
def test_two_ranks_validate_as_one_process_does(two_nodes, template, tmp_path):
    bench, run = Bench(template, quick_parameters(template), tmp_path), tmp_path / "run"
    finish(two_nodes("train", template, "--train-data-roots", bench.data, "-o", run, *as_words(bench.params)))
    val = load_training_data(bench.data, task=bench.template.task_type).subsets["val"]
    assert otx.load(run).score(val) == pytest.approx(read_json(run / "metrics.json")["validation"], abs=1e-4)


def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(two_nodes, colours, tmp_path):
    settings, whole, broken = {"num_iters": 16, "enable_early_stopping": False}, tmp_path / "whole", tmp_path / "broken"
    unbroken = two_nodes(*train_words(colours, whole, "--deterministic", **settings))
    stopped = two_nodes(*train_words(colours, broken, "--deterministic", **settings))
    stopped[0].until_it_says("Epoch 1 (")
    stopped[0].process.terminate()
    finish(stopped, 143)
    finish(two_nodes("train", "--resume-from", broken))
    finish(unbroken)
    torch.testing.assert_close(last_state(broken)["weights"], last_state(whole)["weights"], rtol=0, atol=0)


def test_a_killed_rank_ends_the_other_and_shows_why(two_nodes, colours, tmp_path):
    first, second = two_nodes(*train_words(colours, tmp_path / "run", **ENDLESS))
    first.until_it_says("Epoch 2 (")
    second.until_it_says("")
    second.process.kill()
    assert first.status() != 0
    assert "NCCL" in first.said or "Rank 0 lost the others" in first.said
    assert last_state(tmp_path / "run")["state"]["epoch"] >= 1
