"""One rank's part of a run, here or in a child process: it joins the process group, gets the job, and trains."""

import logging
import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import count
from logging.handlers import QueueHandler
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves

from otx.api.errors import InputError, OTXError
from otx.runtime.machine import usable_cpus
from otx.training.callbacks import run_job
from otx.training.devices import Devices, check_gpu
from otx.training.distributed.environment import setting_variables, timeout_seconds
from otx.training.distributed.payload import DataPaths, Payload
from otx.training.distributed.processes import ERROR, ERROR_FILE, Child, Failure, MessageFile, root_cause_seconds
from otx.training.distributed.rendezvous import FIRST_NODE, STARTED, StoreAddress, interface_towards, wait_until
from otx.training.job import Job
from otx.training.ranks import Ranks
from otx.training.signals import Terminated, deferring_termination, forwarding_stack_requests
from otx.training.state import RunState

JOB, CANCEL, EVENTS = "job", "cancel", "events"
_SHUTDOWN_SECONDS = 15  # of the timeout, to find the cause and end every process in
_LEAST_SHARED_MEMORY = 256 << 20  # a container has 64 MB by default, in which NCCL fails
NCCL_RULES = "OTX_NCCL_RULES"  # the variable that turns the checks on
_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "broadcast", "reduce", "reduce_scatter_tensor"),
    *("all_gather_object", "broadcast_object_list", "barrier"),
)


@dataclass(frozen=True)
class NodeSetup:
    """What the ranks of one command need to know."""

    devices: Devices
    store: StoreAddress
    folder: Path  # private, and on this machine
    job_folder: Path | None = None  # on the first node: holds the job, and lies in the run's folder
    data_paths: DataPaths = field(default_factory=dict)  # on any other


@contextmanager
def joining_group(
    setup: NodeSetup, local_rank: int, cancel_requested: Callable[[], bool], timeout: float | None = None
) -> Iterator[Ranks]:
    """The caller leaves the group, or exits. The process's variables are put back."""
    devices, store, timeout = setup.devices, setup.store.connect(), timeout or timeout_seconds()
    rank, device = devices.base_rank + local_rank, devices.of_rank(local_rank)
    if device.type == "cuda":
        check_gpu(device.index)
        torch.cuda.set_device(device)
    _wait_for_all(store, rank, devices, cancel_requested, timeout)
    with ExitStack() as undo:
        undo.enter_context(setting_variables(devices.variables(local_rank) | _choose_network(store, devices)))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps it
        distributed.init_process_group(
            "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo",
            store=distributed.PrefixStore("group", store),
            rank=rank,
            world_size=devices.world_size,
            timeout=timedelta(seconds=max(timeout / 2, timeout - _SHUTDOWN_SECONDS)),
        )
        if os.environ.get(NCCL_RULES):
            undo.enter_context(enforcing_nccl_rules(device, store))
        yield Ranks(device, rank, devices.world_size, cancel_requested=cancel_requested)


def train_as_rank(setup: NodeSetup, ranks: Ranks, job: Job | None = None) -> RunState:
    if job is None and setup.job_folder:
        job = pickle.loads((setup.job_folder / JOB).read_bytes())
    if setup.devices.place:
        payloads = [Payload.pack(job) if job and ranks.is_main_process else None]
        distributed.broadcast_object_list(payloads, 0)
        job = job or payloads[0].unpack(setup.data_paths, setup.folder)  # type: ignore[union-attr]
        payloads.clear()
    assert job is not None
    with ExitStack() as undo:
        if not ranks.is_main_process:  # it would repeat rank 0's log. What concerns its process is still shown.
            levels = {"otx": logging.ERROR, "otx.training.signals": logging.INFO, __package__: logging.INFO}
            for name, level in levels.items():
                undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
                logging.getLogger(name).setLevel(level)
        # The trainer divides the cache by the world size, but the limit is for each node.
        state = run_job(replace(job, cache_bytes=job.cache_bytes * ranks.size // setup.devices.ranks_on_node), ranks)
    ranks.all_reduce_max(0)  # no rank leaves while another still needs it
    return state


@contextmanager
def enforcing_nccl_rules(device: torch.device, store: distributed.Store) -> Iterator[None]:
    """Check what NCCL demands of a collective call and gloo lets pass, so that ranks on a CPU find such faults.

    Tensors must be contiguous and on the rank's device, and all ranks must make the same calls in one order. torch
    checks the order under TORCH_DISTRIBUTED_DEBUG=DETAIL, but in torch 2.14 that crashes DDP.
    """
    numbers = count()

    def checked(name: str, collective: Callable[..., object], *arguments: object, **keywords: object) -> object:
        leaves = [] if "object" in name else tree_leaves([arguments, keywords])
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        for tensor in tensors:
            refusal = f"NCCL would refuse {name}: a {tuple(tensor.shape)} tensor"
            if tensor.device != device:
                raise ValueError(f"{refusal} is on {tensor.device}, and the rank on {device}.")
            if not tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
                raise ValueError(f"{refusal} is not contiguous.")
        call = " ".join([name, *(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)])
        if (first := store.compare_set(f"call-{next(numbers)}", "", call).decode()) != call:
            raise ValueError(f"NCCL would hang: this rank calls {call} where another calls {first}.")
        return collective(*arguments, **keywords)

    with ExitStack() as undo:
        for name in _COLLECTIVES:
            undo.callback(setattr, distributed, name, getattr(distributed, name))
            setattr(distributed, name, partial(checked, name, getattr(distributed, name)))
        yield


def _wait_for_all(
    store: distributed.Store, rank: int, devices: Devices, cancel_requested: Callable[[], bool], timeout: float
) -> None:
    """torch would wait too, but deaf to signals and failures, and could not say who is missing."""
    if store.add(f"rank-{rank}", 1) > 1:
        raise InputError(
            f"Two nodes both have rank {rank}. Each node's --base-rank must be the number of ranks on the nodes "
            "before it."
        )
    store.add("ranks", 1)

    def have_all_joined() -> bool:
        if cancel_requested() and devices.place:
            raise Terminated
        return store.add("ranks", 0) >= devices.world_size

    if not wait_until(have_all_joined, timeout):
        missing = next((each for each in range(devices.world_size) if not store.check([f"rank-{each}"])), rank)
        raise OTXError(
            f"After {timeout:g} s, rank {missing} has not joined. Check that each node was started and can reach "
            "--rdzv-endpoint, or raise TORCH_DIST_TIMEOUT."
        )
    store.set(STARTED, "")


def _choose_network(store: distributed.Store, devices: Devices) -> dict[str, str]:
    """By itself, gloo takes the interface of the host's name, which is often loopback."""
    interface = interface_towards(store.get(FIRST_NODE).decode() if store.check([FIRST_NODE]) else "127.0.0.1")
    defaults = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
    with suppress(OSError):
        if devices.gpus and shutil.disk_usage("/dev/shm").total < _LEAST_SHARED_MEMORY:
            defaults["NCCL_SHM_DISABLE"] = "1"
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if interface and devices.place is None:  # an interface that the user's shell names is meant for many nodes
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return variables


@contextmanager
def running_ranks(
    work: Callable[[NodeSetup, int], object], setup: NodeSetup, local_ranks: Iterable[int]
) -> Iterator[list[Child]]:
    """A child for each local rank, with torchrun's variables. They are killed when the block ends."""
    devices, children = setup.devices, []
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // devices.ranks_on_node)), "PYTHONWARNINGS": "ignore"}
    defaults = {name: value for name, value in defaults.items() if name not in os.environ}
    with ExitStack() as stack:
        for local_rank in local_ranks:
            folder = setup.folder / f"rank-{local_rank}"
            variables = defaults | devices.variables(local_rank) | {ERROR_FILE: str(folder / ERROR)}
            child = Child(f"Rank {variables['RANK']}", partial(work, setup, local_rank), folder, variables)
            stack.callback(child.kill)
            stack.enter_context(forwarding_stack_requests(child.ask_for_stacks))
            children.append(child)
        yield children


def train_in_child(setup: NodeSetup, local_rank: int) -> None:
    """Rank 0 sends its events, its log and its result to EVENTS. Any rank reports a failure in its error file."""
    with deferring_termination() as termination:
        try:
            _train(setup, local_rank, lambda: termination.is_set() or (setup.folder / CANCEL).exists())
        except (Exception, Terminated) as error:
            time.sleep(root_cause_seconds(error))
            failure = Failure.of_error(error, f"Rank {os.environ['RANK']}")
            failure.write_error_file()
            os._exit(failure.status)
        os._exit(0)  # here, where a late SIGTERM cannot turn success into a failure


def _train(setup: NodeSetup, local_rank: int, cancel_requested: Callable[[], bool]) -> None:
    logger = logging.getLogger("otx")
    with joining_group(setup, local_rank, cancel_requested) as ranks:
        if ranks.is_main_process and setup.job_folder:
            events = MessageFile[object](setup.job_folder / EVENTS)
            logger.addHandler(QueueHandler(events))  # type: ignore[arg-type]  # it only puts
            logger.setLevel(logging.DEBUG)
            ranks.listener = events.put_nowait
            events.put_nowait(train_as_rank(setup, ranks))
        else:
            logger.addHandler(logging.StreamHandler())
            train_as_rank(setup, ranks)
    distributed.destroy_process_group()  # NCCL closes together, so the command's own rank would wait for this one
