"""Real ranks. Each test costs several interpreter starts, so each checks several things."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

import otx
from otx.api.entities.model import ModelEntity
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import InputError
from otx.training.devices import Devices
from otx.training.distributed.processes import Child, Failure
from otx.training.distributed.rendezvous import wait_until
from tests.support import OTX, as_words, quick
from tests.training import odd_tasks
from tests.training.hosting import new_task


@pytest.fixture
def new_children():
    """Lists the processes started since the test began. Other tests' servers may still be running."""
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before


def still_running(processes, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            processes = [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            continue
        if not processes:
            break
        time.sleep(0.1)
    return processes


def test_two_jobs_share_a_machine_and_one_fails_with_its_first_cause_alone(colours, colour_run, tmp_path, new_children):
    template = odd_tasks.template_for(odd_tasks.SecondRankFails, tmp_path)
    one_image = tmp_path / "val" / "grün"
    one_image.mkdir(parents=True)
    (one_image / "0.png").write_bytes((colours / "val" / "grün" / "0.png").read_bytes())
    common = {"train_data_roots": colours, "processes": 2, "params": quick()}
    with ThreadPoolExecutor(2) as pool:
        failing = pool.submit(otx.train, template, output=tmp_path / "bad", **common)
        good = pool.submit(
            otx.train, "ConvNeXt-Atto", val_data_roots=one_image.parent, output=tmp_path / "good", **common
        )
    assert str(failing.exception()) == "Rank 1 failed: ValueError('the first cause')"
    run = good.result()
    assert (run.metrics["images"]["val"], run.metrics["validation"]["Accuracy"]) == (1, 1)
    assert otx.evaluate(load_weights=run, test_data_roots=colours, output=tmp_path)["Accuracy"] == 1
    assert len(list((run.output / "logs").glob("events*"))) == 1
    assert not list(tmp_path.rglob(".ranks-*"))
    assert not still_running(new_children())


def test_ranks_end_with_a_killed_parent_and_one_process_resumes(colours, tmp_path):
    params = quick(num_iters=1000, enable_early_stopping=False)
    line = [
        *OTX,
        "train",
        "ConvNeXt-Atto",
        "--train-data-roots",
        colours,
        "-o",
        tmp_path,
        "--processes",
        "2",
        *as_words(params),
    ]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as parent:
        said = []
        while not said or not said[-1].startswith("Epoch 2 ("):
            said.append(next(parent.stderr))
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert sum(text.startswith("Epoch 1 (") for text in said) == 1
    assert len(descendants) == 1  # the command itself is rank 0
    assert not still_running(descendants)
    run = otx.train(resume_from=tmp_path, processes=1, params={"learning_parameters.num_iters": 3})
    assert len(run.metrics["epochs"]) >= 3
    assert not list(tmp_path.rglob(".ranks-*"))


def test_an_embedded_task_trains_on_ranks_from_a_thread_and_is_cancelled(new_children):
    task, dataset, output = new_task(processes=2, num_iters=1000, enable_early_stopping=False)
    handlers, saved = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(task.train, dataset, output, TrainParameters(save_model=saved.set))
        while not (saved.wait(0.1) or training.done()):
            pass
        task.cancel_training()
    training.result()
    assert output.model_adapters == {}
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert not still_running(new_children())
    best = ModelEntity(None, output.configuration)
    task.save_model(best)
    assert best.get_data("weights.pth")
    task.unload()


def test_a_killed_rank_ends_the_command_with_advice_and_leaves_its_process_as_it_was(cli, colours, tmp_path):
    template, before = odd_tasks.template_for(odd_tasks.SecondRankIsKilled, tmp_path), dict(os.environ)
    outcome = cli("train", template, "--train-data-roots", colours, "-o", "run", "--processes", 2, *as_words(quick()))
    assert (outcome.status, outcome.err.count("otx: error:")) == (1, 1), outcome.err
    for phrase in ("Rank 1 was killed", "Lower --batch-size", "--resume-from", "said by rank 1"):
        assert phrase in outcome.err
    assert (dict(os.environ), torch.distributed.is_initialized()) == (before, False)


def test_a_rank_that_aborts_as_nccl_does_shows_its_own_words_and_leaves_no_orphan(tmp_path):
    code = (
        "import os, resource, subprocess\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "print('Watchdog caught collective operation timeout, orphan', subprocess.Popen(['sleep', '60']).pid)\n"
        "os.abort()"
    )
    child = Child("Rank 1", partial(exec, code), tmp_path, {})
    try:
        assert wait_until(child.find_failure, 60)
        message = child.find_failure().message
        orphan = psutil.Process(int(re.search(r"orphan (\d+)", message)[1]))
    finally:
        child.kill()
    assert message.startswith("Rank 1 crashed (Abort")
    assert ("Watchdog caught" in message, "memory" in message) == (True, False)
    assert not still_running([orphan])


def test_a_crashed_child_is_reported_where_there_is_no_sigkill(tmp_path, monkeypatch):
    child = Child("It", partial(sys.exit, "its last line"), tmp_path, {})
    monkeypatch.delattr(signal, "SIGKILL")  # as on Windows
    assert wait_until(child.find_failure, 60)
    assert child.find_failure().message == "It ended with status 1. Its output ends:\nits last line"


def test_errors_of_nccl_keep_all_their_lines_and_those_of_memory_get_advice():
    text = "NCCL error in: NCCLUtils.cpp\nLast error:\nError while creating shared memory segment /dev/shm/nccl-x"
    assert text in Failure.of_error(torch.distributed.DistBackendError(text), "Rank 0").message
    assert "Lower --batch-size" in Failure.of_error(torch.OutOfMemoryError("CUDA out of memory."), "Rank 0").message


@pytest.mark.parametrize(
    ("gpus", "processes", "phrase"),
    [
        ("63", None, "GPU"),
        ("0,0", None, "different"),
        ("a", None, "0,1"),
        ("0", 2, "not both"),
        (None, 0, "from 1"),
    ],
)
def test_devices_that_cannot_be_had(gpus, processes, phrase):
    with pytest.raises(InputError, match=phrase):
        Devices.chosen(gpus, processes)
