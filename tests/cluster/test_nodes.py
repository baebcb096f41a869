"""Two nodes, each with a network of its own. The second sees neither the first's run nor its copy of the data.

Each run starts several interpreters, so all but the first test are left to `tox -e nodes`.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

import otx
from otx.training.checkpoints import load_model
from tests.cluster.commands import ENDLESS, free_port, train_words
from tests.support import OTX, last_state, quick, read_json
from tests.training import odd_tasks

slow = pytest.mark.skipif(not os.environ.get("OTX_ALL_NODE_TESTS"), reason="run by `tox -e nodes`")
TIMEOUT = 60


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class TwoNodes:
    def __init__(self, start, colours, folder):
        self.start, self.names = start, [f"otx-{os.getpid()}-{number}" for number in (1, 2)]
        self.private = folder / "first"
        self.data = [shutil.copytree(colours, where / "data") for where in (self.private, folder / "second")]
        self.run = self.private / "run"

    def connect(self):
        ip("link", "add", "eth0", "netns", self.names[0], "type", "veth", "peer", "eth0", "netns", self.names[1])
        for number, name in enumerate(self.names, 1):
            ip("-n", name, "address", "add", f"10.78.0.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def train(self, *flags, counts=(1, 1), timeout=600, environment=(), **options):
        """The same line on both, but for the base rank and the data's place. Each has 64 MB of shared memory."""
        commands = []
        for node, name in enumerate(self.names):
            hiding = 'mount -t tmpfs tmpfs "$0" && ' if node else ""
            inside = ["ip", "netns", "exec", name, "sh", "-c"]
            inside += [f'{hiding}mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', self.private]
            place = ["--rdzv-endpoint", "10.78.0.1:29400", "--base-rank", sum(counts[:node])]
            place += ["--world-size", sum(counts), "--processes", counts[node]]
            words = train_words(self.data[node], self.run, *place, *flags, **options)
            commands.append(self.start(*inside, *OTX, *words, TORCH_DIST_TIMEOUT=str(timeout), **dict(environment)))
        return commands


@pytest.fixture
def nodes(start, colours, tmp_path):
    two = TwoNodes(start, colours, tmp_path)
    try:
        for name in two.names:
            ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError):
        if os.environ.get("OTX_ALL_NODE_TESTS"):
            raise
        pytest.skip("network namespaces need root and iproute2")
    try:
        two.connect()
        yield two
    finally:
        for name in two.names:
            ip("netns", "delete", name)


def weights_of(run):
    return last_state(run)["weights"]


def resumes_alone(run):
    done = last_state(run)["state"]["epoch"]
    resumed = otx.train(resume_from=run, processes=1, params={"learning_parameters.num_iters": done + 1})
    return [each["epoch"] for each in resumed.metrics["epochs"]] == list(range(1, done + 2))


def test_two_nodes_train_dump_their_stacks_and_stop_on_sigterm_with_a_checkpoint(nodes):
    first, second = nodes.train("--deterministic", **ENDLESS)
    first.until_it_says("Epoch 2 (")
    for command in (first, second):
        command.process.send_signal(signal.SIGUSR1)
        command.until_it_says("in run_job")

    second.process.terminate()
    assert (first.status(), second.status()) == (143, 143), first.said
    assert "--resume-from" in first.said
    assert "Epoch" not in second.said
    assert last_state(nodes.run)["state"]["step"] > 0  # within an epoch
    assert resumes_alone(nodes.run)


@slow
def test_unequal_nodes_resume_a_run_to_the_weights_of_one_machine(nodes, colours, tmp_path):
    settings = {"num_iters": 12, "enable_early_stopping": False}
    whole = otx.train(
        "ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / "whole", processes=3, params=quick(**settings)
    )
    first, second = nodes.train(counts=(1, 2), **settings)
    first.until_it_says("Epoch 1 (")
    second.process.send_signal(signal.SIGUSR1)
    first.process.terminate()
    assert (first.status(), second.status()) == (143, 143), first.said
    assert "in run_job" in second.said.partition("Rank 2 (process")[2]
    first, second = nodes.train("--resume-from", nodes.run, counts=(2, 1), **settings)
    assert (first.status(), second.status()) == (0, 0), first.said + second.said
    assert "Epoch 1 (" not in first.said
    torch.testing.assert_close(weights_of(nodes.run), weights_of(whole.output), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(
    ("fault", "first_says", "second_says"),
    [
        ("rank killed", "Rank 2 was killed", "The first node shows why"),
        ("rank frozen", "lost the others", "The first node shows why"),
        ("link cut", "Rank 0 lost the others", "lost the others"),
        ("second killed", "Rank 0 lost the others", None),
        ("first killed", None, "The first node, at 10.78.0.1:29400, has ended"),
    ],
)
def test_a_fault_ends_every_process_in_time_and_the_run_resumes(nodes, fault, first_says, second_says):
    counts = (1, 1) if fault == "link cut" else (1, 2)
    as_users_run_it = {"OTX_NCCL_RULES": ""}
    first, second = nodes.train(counts=counts, timeout=TIMEOUT, environment=as_users_run_it, **ENDLESS)
    first.until_it_says("Epoch 2 (")
    second.until_it_says("")
    {
        "rank killed": lambda: second.ranks()[0].kill(),
        "rank frozen": lambda: second.ranks()[0].suspend(),
        "link cut": lambda: ip("-n", nodes.names[1], "link", "set", "eth0", "down"),
        "second killed": second.process.kill,
        "first killed": first.process.kill,
    }[fault]()
    began = time.monotonic()
    for command, says in ((first, first_says), (second, second_says)):
        assert command.status() == (1 if says else -signal.SIGKILL)
        assert command.said.count("otx: error:") == bool(says), command.said
        assert (says or "") in command.said
        assert "Traceback" not in command.said
    assert time.monotonic() - began < (TIMEOUT / 3 if "killed" in fault else TIMEOUT)
    assert resumes_alone(nodes.run)


@slow
def test_a_node_with_other_data_is_the_one_cause(nodes):
    (nodes.data[1] / "train" / "grün" / "0.png").unlink()
    (nodes.data[1] / "val" / "grün" / "0.png").write_bytes(b"another")
    first, second = nodes.train()
    assert (first.status(), second.status()) == (2, 1)
    assert f"2 data files are missing or differ from the first node's, such as {nodes.data[1]}" in first.said


@slow
def test_the_users_own_torchrun(start, colours, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2", "-m", "otx"]
    command = start(*torchrun, *train_words(colours, tmp_path / "run", num_iters=9, enable_early_stopping=False))
    command.until_it_says("Epoch 1 (")
    assert len(command.family) == 2  # each joins the group itself
    assert command.status() == 0, command.said
    assert command.said.count("Epoch 1 (") == 1
    assert "Ranks: 2 on CPU" in (tmp_path / "run" / "cli_report.log").read_text()
    assert read_json(tmp_path / "run" / "metrics.json")["validation"]["Accuracy"] == 1

    template = odd_tasks.template_for(odd_tasks.SecondRankFails, tmp_path)
    command = start(*torchrun, *train_words(colours, tmp_path / "bad", template=template))
    assert command.status() == 1
    ours, _, torchruns = command.said.partition("Root Cause")
    assert ours.count("Rank 1 failed: ValueError('the first cause')") == 1, command.said
    assert "the first cause" in torchruns


@slow
def test_a_script_trains_twice_on_two_nodes(start, colours, tmp_path):
    """As a host, whose ranks are child processes."""
    code = """if True:
        import sys, otx
        from tests.support import quick
        place = {"rdzv_endpoint": sys.argv[1], "base_rank": int(sys.argv[2]), "world_size": 2}
        for name in ("one", "two"):
            otx.train("ConvNeXt-Atto", train_data_roots=sys.argv[3], output=name, params=quick(num_iters=1), **place)"""
    endpoint = f"127.0.0.1:{free_port()}"
    commands = [start(sys.executable, "-c", code, endpoint, rank, colours) for rank in range(2)]
    assert [each.status() for each in commands] == [0, 0], [each.said for each in commands]
    assert "Ranks: 2 on CPU" in (tmp_path / "two" / "cli_report.log").read_text()


@slow
def test_a_command_whose_own_rank_is_stuck_still_ends_with_the_cause(start, colours, tmp_path):
    template = odd_tasks.template_for(odd_tasks.FirstRankIsStuck, tmp_path)
    command = start(*OTX, *train_words(colours, tmp_path / "run", "--processes", 2, template=template))
    assert command.status() == 1
    assert command.said.count("the first cause") == 1, command.said


@slow
def test_one_process_dumps_its_stacks_opens_a_debugger_on_loopback_and_stops_on_sigterm(start, colours, tmp_path):
    command = start(*OTX, *train_words(colours, tmp_path / "run", **ENDLESS), OTX_DEBUGGER_PORT="0")
    command.until_it_says("Epoch 2 (")
    command.process.send_signal(signal.SIGUSR1)
    command.until_it_says("in run_job")
    assert not listening(command)
    command.process.send_signal(signal.SIGUSR2)
    command.until_it_says("listens for a debugger at 127.0.0.1:")
    port = int(command.said.partition("debugger at 127.0.0.1:")[2].partition(".")[0])
    owners = [each for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port]
    assert [each.laddr.ip for each in owners] == ["127.0.0.1"]
    with socket.create_connection(("127.0.0.1", port)) as client:
        assert client.recv(15) == b"Content-Length:"  # the debug adapter's greeting
    command.process.terminate()
    assert command.status() == 143, command.said
    assert load_model(tmp_path / "run" / "checkpoints" / "last.pth", "it").metadata.validation


def listening(command):
    return [each for each in command.process.net_connections() if each.status == "LISTEN"]
