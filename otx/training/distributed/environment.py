"""The cluster environment of a command, from its flags or from the variables of torchrun or srun."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from otx.api.errors import InputError

DEFAULT_TIMEOUT_SECONDS = 1800
DEFAULT_PORT = 29400
_NO_ENDPOINT = "Give every node the same --rdzv-endpoint HOST:PORT, with the host of the node whose base rank is 0."


def timeout_seconds() -> float:
    """How long ranks and nodes wait for each other."""
    text = os.environ.get("TORCH_DIST_TIMEOUT", "").strip() or str(DEFAULT_TIMEOUT_SECONDS)
    with suppress(ValueError):
        if 1 <= float(text) <= 1e7:
            return float(text)
    raise InputError(f"TORCH_DIST_TIMEOUT must be a number of seconds from 1 to 10000000, not '{text}'.")


@contextmanager
def setting_variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@dataclass(frozen=True)
class ClusterEnvironment:
    """Where the first node is, and which of the run's ranks this command starts."""

    host: str  # of the first node
    port: int
    position: int  # this command's first rank
    total: int  # the world size
    counts_nodes: bool = False  # `position` and `total` count equal nodes, and not ranks
    local_rank: int | None = None  # set where a launcher starts one command for each rank
    local_commands: int = 1
    has_agent_store: bool = False  # torchrun itself listens on the port

    @classmethod
    def detect(
        cls,
        rdzv_endpoint: str | None = None,
        base_rank: int | None = None,
        world_size: int | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> Self | None:
        """None for a command that runs by itself. As in OTX 1.6, a world size of 0 is this node's own."""
        if (base_rank or 0) < 0 or (world_size or 0) < 0:
            raise InputError("--base-rank and --world-size must not be negative.")
        if base_rank and base_rank >= (world_size or 0):
            raise InputError(f"--base-rank {base_rank} needs a larger --world-size: the number of ranks on all nodes.")
        endpoint = _parse_endpoint(rdzv_endpoint) if rdzv_endpoint else None
        if base_rank and not (endpoint and endpoint[1]):
            raise InputError(_NO_ENDPOINT)
        if world_size:
            return cls(*(endpoint or ("localhost", 0)), base_rank or 0, world_size)
        try:
            return cls._of_torchrun(environment) or cls._of_srun(environment, endpoint)
        except (KeyError, ValueError) as error:
            raise InputError(
                f"The launcher's environment lacks or garbles {error}. Give --rdzv-endpoint, --base-rank and "
                "--world-size, or --world-size 1 to train alone."
            ) from None

    @classmethod
    def _of_torchrun(cls, environment: Mapping[str, str]) -> Self | None:
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys() or int(environment["WORLD_SIZE"]) < 2:
            return None
        local = environment.get("LOCAL_RANK")
        return cls(
            environment["MASTER_ADDR"],
            int(environment["MASTER_PORT"]),
            int(environment["RANK"]),
            int(environment["WORLD_SIZE"]),
            counts_nodes=local is None,
            local_rank=None if local is None else int(local),
            local_commands=int(environment.get("LOCAL_WORLD_SIZE", 1)),
            has_agent_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @classmethod
    def _of_srun(cls, environment: Mapping[str, str], endpoint: tuple[str, int] | None) -> Self | None:
        # A batch script has SLURM_NTASKS too, and a shell under `srun --pty` has both, but each runs only once.
        tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
        if tasks < 2 or "SLURM_PTY_PORT" in environment or "TORCHELASTIC_RUN_ID" in environment:
            return None
        nodes = int(environment["SLURM_STEP_NUM_NODES"])
        own_port = 20000 + (int(environment["SLURM_JOB_ID"]) * 31 + int(environment["SLURM_STEP_ID"])) % 9000
        host, port = endpoint or (
            environment.get("MASTER_ADDR") or first_host(environment["SLURM_STEP_NODELIST"]),
            int(environment.get("MASTER_PORT", own_port)),
        )
        local = None if tasks == nodes else int(environment["SLURM_LOCALID"])
        return cls(host, port, int(environment["SLURM_PROCID"]), tasks, local is None, local, math.ceil(tasks / nodes))

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def ranks(self, here: int) -> tuple[int, int]:
        """The first rank of a command that starts `here` of them, and the number of all ranks."""
        scale = here if self.counts_nodes else 1
        base, world = self.position * scale, self.total * scale
        if base + here > world:
            raise InputError(f"{here} ranks from --base-rank {base} on do not fit in --world-size {world}.")
        if here < world and not self.port:
            raise InputError(f"--world-size {world} is more than the {here} of this node. {_NO_ENDPOINT}")
        return base, world


def first_host(node_list: str) -> str:
    """Of a Slurm host list such as gpu[03-05,09],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _parse_endpoint(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and not (parts.path or parts.username or parts.query):
            return parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
    raise InputError(f"--rdzv-endpoint takes HOST:PORT, such as node1:29400 or [fd00::1]:29400; not '{text}'.")
