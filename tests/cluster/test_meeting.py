"""How commands find their place and agree on ranks. They meet over real sockets, but start no rank."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.api.errors import InputError, OTXError
from otx.training.devices import Devices
from otx.training.distributed import group
from otx.training.distributed.environment import ClusterEnvironment, first_host, timeout_seconds
from otx.training.distributed.launch import run_other_node
from otx.training.distributed.payload import find_paths, move_path, with_moves
from otx.training.distributed.rendezvous import SETUP, STARTED, Rendezvous
from tests.cluster.commands import free_port

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[03-04]", "SLURM_STEP_NUM_NODES": "2"}
SRUN |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
FACTS = {"version of otx": otx.__version__, "world size": 4, "kind of device": "CPU"}


@pytest.mark.parametrize(
    ("flags", "environment", "host", "ranks"),
    [
        (("[fd00::1]:5", 4, 8), {}, "fd00::1", (4, 8)),
        ((" Node1 ", 0, 8), TORCHRUN, "node1", (0, 8)),
        ((), TORCHRUN, "head", (5, 8)),
        ((), TORCHRUN | SRUN, "head", (5, 8)),
        ((), SRUN, "gpu03", (4, 8)),
        (("other:1",), SRUN, "other", (4, 8)),
        ((), SRUN | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"}, "gpu03", (6, 8)),
    ],
)
def test_a_command_that_is_given_four_processes_finds_its_ranks(flags, environment, host, ranks):
    place = ClusterEnvironment.detect(*flags, environment=environment)
    assert (place.host, place.ranks(Devices.at(place, None, 4).processes)) == (host, ranks)


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        (("localhost:0", 0, 0), {}),  # the defaults of OTX 1.6
        ((), {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}),  # a batch script
        ((), SRUN | {"SLURM_PTY_PORT": "1"}),
        ((), {"RANK": "3"}),
        ((None, None, 1), TORCHRUN),
    ],
)
def test_a_command_that_is_alone(flags, environment):
    place = ClusterEnvironment.detect(*flags, environment=environment)
    assert place is None or Devices.at(place, None, None).is_alone


@pytest.mark.parametrize(
    ("present", "gpus", "own"), [(4, None, (1,)), (4, "2,3", (3,)), (1, None, (0,)), (0, None, ())]
)
def test_each_command_of_a_launcher_takes_one_gpu(monkeypatch, present, gpus, own):
    monkeypatch.setattr("torch.cuda.device_count", lambda: present)
    monkeypatch.setattr("otx.training.devices._try_kernel", lambda index: "")
    assert Devices.at(ClusterEnvironment.detect(environment=TORCHRUN), gpus, None).gpus == own


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--world-size", "4"], "--rdzv-endpoint HOST:PORT"),
        (["--world-size", "2", "--processes", "3"], "do not fit"),
        (["--base-rank", "2", "--world-size", "2"], "larger --world-size"),
        (["--base-rank", "1", "--world-size", "2"], "--rdzv-endpoint HOST:PORT"),
        (["--base-rank", "-1"], "negative"),
        (["--rdzv-endpoint", "http://localhost:1"], "HOST:PORT"),
        (["--rdzv-endpoint", "localhost:99999"], "HOST:PORT"),
    ],
)
def test_flags_that_name_no_place(cli, colours, words, phrase):
    cli("train", "ConvNeXt-Atto", "--train-data-roots", colours, *words).assert_refused(phrase)


@pytest.mark.parametrize("text", ["soon", "0", "nan", "-5"])
def test_a_timeout_that_is_none(monkeypatch, text):
    monkeypatch.setenv("TORCH_DIST_TIMEOUT", text)
    with pytest.raises(InputError, match="TORCH_DIST_TIMEOUT"):
        timeout_seconds()


def test_slurm_host_lists():
    lists = {"a": "a", "a,b": "a", "gpu[03-05,09],cpu1": "gpu03", "r[1-2]n[07,09]-ib": "r1n07-ib"}
    assert {text: first_host(text) for text in lists} == lists


@pytest.fixture
def port():
    return free_port()


def place_at(port, base_rank=0, world_size=4):
    return ClusterEnvironment("127.0.0.1", port, base_rank, world_size)


@pytest.mark.parametrize(
    ("facts", "phrase"),
    [({"world size": 5}, "world size is 4 here, but 5"), ({"version of otx": "0"}, "but 0 on the first node")],
)
def test_a_node_that_does_not_fit_is_shown_by_the_first_whoever_else_calls(port, facts, phrase):
    first = Rendezvous.at(place_at(port))
    with ThreadPoolExecutor(1) as pool, socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        other = pool.submit(run_other_node, place_at(port, 1), None, None, {})
        first.post(SETUP, {"devices": (None, None), "facts": FACTS | facts})
        with pytest.raises(InputError, match=f"On node .*{phrase}") as raised:
            first.wait_for("anything")
        first.close(raised.value)
    assert "The first node shows why" in str(other.exception())


def test_a_node_that_comes_just_after_an_error_in_the_data_hears_of_it(cli, port, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run_other_node, place_at(port, 1, 2), None, None, {})
        words = ["--rdzv-endpoint", f"127.0.0.1:{port}", "--world-size", 2]
        cli("train", "--train-data-roots", tmp_path / "absent", *words).assert_refused("absent")
    assert "The first node shows why" in str(other.exception())
    socket.create_server(("127.0.0.1", port)).close()  # the port is free again


def test_a_rank_that_never_comes_and_one_that_two_nodes_claim(port, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DIST_TIMEOUT", "1")
    with closing(Rendezvous.at(place_at(port))) as first:
        setup = group.NodeSetup(Devices(place=place_at(port)), first.address, tmp_path)
        for phrase in ("After 1 s, rank 1 has not joined", "both have rank 0"):
            with pytest.raises(OTXError, match=phrase), group.joining_group(setup, 0, lambda: False):
                pytest.fail("It joined.")


def test_a_node_finds_no_first_node_or_one_that_is_busy_and_leaves_that_alone(port, monkeypatch):
    monkeypatch.setenv("TORCH_DIST_TIMEOUT", "1")
    with pytest.raises(OTXError, match="After 1 s, the first node does not answer"):
        Rendezvous.at(place_at(port, 1))
    with closing(Rendezvous.at(place_at(port))) as first:
        first.address.connect().set(STARTED, "")
        with pytest.raises(OTXError, match="has all its ranks"):
            run_other_node(place_at(port, 1), None, None, {})
        assert first.failure is None


def test_a_port_that_is_taken(cli, colours):
    with socket.create_server(("127.0.0.1", 0)) as other:
        words = ["--rdzv-endpoint", f"127.0.0.1:{other.getsockname()[1]}", "--world-size", 2]
        cli("train", "--train-data-roots", colours, *words).assert_refused("already in use")


NAMES = st.lists(st.sampled_from(["a", "ab", "é b"]), min_size=1, max_size=3).map(lambda parts: "/" + "/".join(parts))


@settings(derandomize=True, deadline=None, database=None)
@given(NAMES, NAMES)
def test_a_path_moves_with_its_folder_and_not_with_one_of_a_like_name(path, folder):
    inside = f"{path}/".startswith(f"{folder}/")
    assert move_path(Path(path), {folder: "/new"}) == Path("/new" + path.removeprefix(folder) if inside else path)
    entries = {"roots": [path], "model": {"weights": path, "size": 3}, "note": {"text": path}}
    assert with_moves(entries, {folder: "/new"})["note"] == entries["note"]
    assert with_moves(f"{path}/a.py:go", {path: "/new"}) == "/new/a.py:go"
    assert find_paths({"hook": f"{path}.py:go"}) == {"hook": [f"{path}.py"]}
    assert find_paths(entries) == {"roots": [path], "model.weights": [path]}
