"""Where a run computes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import torch

from otx.api.errors import InputError
from otx.training.distributed.environment import ClusterEnvironment
from otx.training.distributed.rendezvous import Rendezvous

logger = logging.getLogger(__name__)

MOST_PROCESSES = 1024
Gpus = str | int | Sequence[int] | None
_NO_GPU = ("not compiled with CUDA", "Found no NVIDIA driver", "No CUDA GPUs are available", "No HIP GPUs")
_CHOOSE_A_BUILD = "https://pytorch.org/get-started/locally"


@dataclass(frozen=True)
class Devices:
    gpus: tuple[int, ...] = ()
    processes: int = 1  # the ranks that this command starts
    place: ClusterEnvironment | None = None  # if other commands start more
    rendezvous: Rendezvous | None = field(default=None, compare=False)  # on the first node of several

    @classmethod
    def chosen(cls, gpus: Gpus = None, processes: int | None = None, *, here: bool = True) -> Self:
        """What the user asked for; otherwise the first GPU if one works `here`, or one CPU process."""
        if gpus is not None and processes is not None:
            raise InputError("Give --gpus for one rank on each GPU, or --processes for CPU ranks, but not both.")
        if processes is not None:
            if not 1 <= processes <= MOST_PROCESSES:
                raise InputError(f"--processes must be from 1 to {MOST_PROCESSES}, not {processes}.")
            return cls((), processes)
        if gpus is None:
            return cls((0,) if here and _first_gpu_works() else ())
        words = [word.strip() for word in str(gpus).split(",")] if isinstance(gpus, str | int) else list(map(str, gpus))
        if not words or not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
            raise InputError(f"--gpus takes different GPU numbers with commas between them, such as 0,1; not '{gpus}'.")
        indices = tuple(map(int, words))
        if here:
            # Trying a GPU takes memory on it, so each of the others is tried by its own rank.
            check_gpu(max(indices) if max(indices) >= torch.cuda.device_count() else indices[0])
        return cls(indices, len(indices))

    @classmethod
    def at(cls, place: ClusterEnvironment, gpus: Gpus, processes: int | None) -> Self:
        """This command's part of the devices that every command of a launcher was given."""
        if place.local_rank is None:
            devices = cls.chosen(gpus, processes)
            return devices if place.ranks(devices.processes)[1] == devices.processes else replace(devices, place=place)
        if gpus is None and processes is None and (present := torch.cuda.device_count()):
            gpus = range(present)
        own = cls.chosen(gpus, processes, here=False).gpus
        if 1 < len(own) <= place.local_rank:
            raise InputError(f"There are {len(own)} GPUs for {place.local_commands} ranks. Start one for each GPU.")
        own = own[place.local_rank :][:1] or own  # Slurm can show each task only its own GPU
        for gpu in own:
            check_gpu(gpu)
        return cls(own, 1, place)

    @property
    def world_size(self) -> int:
        return self.place.ranks(self.processes)[1] if self.place else self.processes

    @property
    def base_rank(self) -> int:
        return self.place.ranks(self.processes)[0] if self.place else 0

    @property
    def ranks_on_node(self) -> int:
        return self.processes * (self.place.local_commands if self.place else 1)

    @property
    def is_alone(self) -> bool:
        return self.world_size == 1

    @property
    def kind(self) -> str:
        return "GPU" if self.gpus else "CPU"

    def of_rank(self, local_rank: int = 0) -> torch.device:
        return torch.device("cuda", self.gpus[local_rank]) if self.gpus else torch.device("cpu")

    def variables(self, local_rank: int) -> dict[str, str]:
        """Those that torchrun would give one of this command's ranks."""
        on_node = local_rank + ((self.place and self.place.local_rank) or 0)
        numbers = {"RANK": self.base_rank + local_rank, "WORLD_SIZE": self.world_size}
        numbers |= {"LOCAL_RANK": on_node, "LOCAL_WORLD_SIZE": self.ranks_on_node}
        return {name: str(number) for name, number in numbers.items()}


def check_gpu(index: int) -> None:
    """Raise what is wrong with a GPU, and how to mend it."""
    if 0 < (present := torch.cuda.device_count()) <= index:
        raise InputError(
            f"There is no GPU {index}. Name only those of this machine: {','.join(map(str, range(present)))}."
        )
    if error := _try_kernel(index if present else 0):
        raise InputError(f"{_diagnose(index, error)} Or use --processes N to train on N CPU ranks.")


def _first_gpu_works() -> bool:
    error = _try_kernel(0)
    if error and not any(text in error for text in _NO_GPU):
        _warn_once(f"{_diagnose(0, error)} Using the CPU, which is much slower.")
    return not error


def _try_kernel(index: int) -> str:
    """Run one kernel. torch counts a GPU as available even if it has no code for it."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except Exception as error:  # torch raises AssertionError and a plain Exception too
        return str(error).strip().partition("\n")[0] or repr(error)
    return ""


def _diagnose(index: int, error: str) -> str:
    build = f"torch {torch.__version__}"
    if "not compiled with CUDA" in error:
        return f"{build} is built without CUDA, so it can use no GPU. Install a CUDA build: {_CHOOSE_A_BUILD}."
    if "too old" in error:
        return (
            f"The NVIDIA driver is too old for {build}, which needs CUDA {torch.version.cuda}. Update the driver, or "
            f"install a torch for the CUDA version that nvidia-smi shows: {_CHOOSE_A_BUILD}."
        )
    if any(text in error for text in _NO_GPU):
        return (
            "This machine shows no GPU. Check that nvidia-smi lists one, that CUDA_VISIBLE_DEVICES does not hide it, "
            "and that a container was started with --gpus all."
        )
    if "no kernel image" in error:
        card, built = torch.cuda.get_device_name(index), ", ".join(torch.cuda.get_arch_list())
        return f"{build} has no code for GPU {index}, the {card}, only for {built}. Install another: {_CHOOSE_A_BUILD}."
    return f"GPU {index} does not work: {error.rstrip('.')}. See what nvidia-smi says, or name another with --gpus."


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
