"""Where a run computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from otx.api.errors import InputError

MOST_PROCESSES = 1024


@dataclass(frozen=True)
class Devices:
    gpus: tuple[int, ...] = ()
    processes: int = 1

    @classmethod
    def chosen(cls, gpus: str | int | Sequence[int] | None = None, processes: int | None = None) -> Self:
        """What the user asked for; otherwise the first GPU if there is one, or one CPU process."""
        if gpus is not None and processes is not None:
            raise InputError("Give --gpus for one rank on each GPU, or --processes for CPU ranks, but not both.")
        if processes is not None:
            if not 1 <= processes <= MOST_PROCESSES:
                raise InputError(f"--processes must be from 1 to {MOST_PROCESSES}, not {processes}.")
            return cls((), processes)
        if gpus is None:
            return cls((0,) if torch.cuda.is_available() else ())
        words = [word.strip() for word in str(gpus).split(",")] if isinstance(gpus, str | int) else list(map(str, gpus))
        if not words or not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
            raise InputError(f"--gpus takes different GPU numbers with commas between them, such as 0,1; not '{gpus}'.")
        indices, present = tuple(map(int, words)), torch.cuda.device_count()
        if max(indices) >= present:
            raise InputError(
                f"There is no GPU {max(indices)}: this machine has {present}. "
                "Name only GPUs that it has, or use --processes N to train on N CPU ranks."
            )
        return cls(indices, len(indices))

    @property
    def kind(self) -> str:
        return "GPU" if self.gpus else "CPU"

    def of_rank(self, local_rank: int = 0) -> torch.device:
        return torch.device("cuda", self.gpus[local_rank]) if self.gpus else torch.device("cpu")
