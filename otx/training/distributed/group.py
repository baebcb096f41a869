"""One rank's part of a run: it joins the process group, gets the job, and trains."""

import logging
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch._prims_common import suggest_memory_format

from otx.api.errors import InputError, OTXError
from otx.training.callbacks import run_job
from otx.training.devices import Devices, check_gpu
from otx.training.distributed.environment import setting_variables, timeout_seconds
from otx.training.distributed.payload import DataPaths, Payload
from otx.training.distributed.rendezvous import FIRST_NODE, STARTED, StoreAddress, interface_towards, wait_until
from otx.training.job import Job
from otx.training.ranks import Ranks
from otx.training.signals import Terminated
from otx.training.state import RunState

JOB = "job"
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
        tensors = [] if "object" in name else _collect_tensors([*arguments, *keywords.values()])
        for tensor in tensors:
            if fault := _find_fault(tensor, device):
                raise ValueError(f"NCCL would refuse {name}: a {tuple(tensor.shape)} tensor {fault}.")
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


def _collect_tensors(value: object) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for each in value for tensor in _collect_tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _find_fault(tensor: Tensor, device: torch.device) -> str:
    if tensor.device != device:
        return f"is on {tensor.device}, and the rank on {device}"
    if not tensor.is_contiguous(memory_format=suggest_memory_format(tensor)):
        return "is not contiguous"
    return ""
