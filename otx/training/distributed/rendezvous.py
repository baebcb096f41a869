"""The key-value store in which ranks meet, and what the commands of a run tell each other through it."""

import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from itertools import count
from typing import Any, Self

import psutil
from torch import distributed

from otx.api.errors import InputError, OTXError
from otx.training.distributed.environment import ClusterEnvironment, timeout_seconds
from otx.training.distributed.processes import Failure

_IS_POSIX = os.name == "posix"  # on Windows, torch's store has no libuv and takes no socket
POLL_SECONDS = 0.1
PARTING_SECONDS = 5  # for which nodes wait for each other at the end
SETUP, FAILURE, END = "setup", "failure", "end"  # JSON; of each, the first value that is posted stands
FIRST_NODE, STARTED = "first-node", "started"  # its address as the others see it; whether all ranks have joined
_runs = count()  # of this process, as a script under torchrun may train more than once


@dataclass(frozen=True)
class StoreAddress:
    """A TCPStore on the first node, or a file for a run on one machine."""

    file: str = ""
    host: str = "127.0.0.1"
    port: int = 0
    prefix: str = "otx"

    def connect(self) -> distributed.Store:
        if self.file:
            return distributed.FileStore(self.file, -1)
        store = distributed.TCPStore(self.host, self.port, timeout=timedelta(seconds=timeout_seconds()))
        return distributed.PrefixStore(self.prefix, store)

    def serve(self) -> distributed.Store:
        """Listen on the host's address if it is this machine's, else on all: nodes may resolve a name differently."""
        host = "127.0.0.1" if self.host == "localhost" else self.host
        if is_loopback(host) or _interface_with(host):
            listener = socket.create_server((host, self.port), family=_family(host), backlog=1024)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(("", self.port), family=family, backlog=1024, dualstack_ipv6=both)
        with listener:
            descriptor = listener.detach() if _IS_POSIX else None
        server = distributed.TCPStore(
            host, self.port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor, use_libuv=_IS_POSIX
        )
        return distributed.PrefixStore(self.prefix, server)


def is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def interface_towards(address: str) -> str | None:
    """The name of the network interface that leads to an address."""
    with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # chooses a route, and sends nothing
        return _interface_with(probe.getsockname()[0]) if _IS_POSIX else None
    return None


def _interface_with(address: str) -> str | None:
    owners = (name for name, entries in psutil.net_if_addrs().items() for each in entries if each.address == address)
    return next(owners, None)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Rendezvous:
    """One command's connection. A thread does the talking, because a call over a cut link may never return."""

    def __init__(self, address: StoreAddress, store: distributed.Store, is_first: bool = True) -> None:
        self.address, self.is_first, self._store = address, is_first, store
        self.stated_devices: tuple[Any, int | None] = None, None  # the first node's --gpus and --processes
        self._posted: dict[str, Any] = {}
        self._agreed: dict[str, Any] = {}
        self._heard, self._timeout, self._is_lost = time.monotonic(), timeout_seconds(), False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._exchange, name="rendezvous", daemon=True)
        self._thread.start()

    @classmethod
    def at(cls, place: ClusterEnvironment) -> Self:
        """The first node serves the store, unless torchrun does."""
        address = StoreAddress(host=place.host, port=place.port)
        if place.has_agent_store:
            address = replace(address, prefix=f"otx/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}")
        if place.position or place.has_agent_store:
            return cls(address, _connect(address, place.endpoint), is_first=place.position == 0)
        try:
            return cls(address, address.serve())
        except OSError as error:
            raise InputError(
                f"Cannot listen at {place.endpoint}: {os.strerror(error.errno or 0)}. Choose another port, and give "
                "--base-rank 0 to one node only."
            ) from None

    def post(self, key: str, value: object) -> None:
        self._posted.setdefault(key, value)

    def get(self, key: str) -> Any:
        return self._agreed.get(key, self._posted.get(key))

    def fail(self, failure: Failure) -> None:
        if self.failure is None:
            where = "" if self.is_first else f"On node {socket.gethostname()}: "
            self.post(FAILURE, asdict(replace(failure, message=where + failure.message)))

    @property
    def failure(self) -> Failure | None:
        """The first on any node."""
        if found := self.get(FAILURE):
            return Failure(**found)
        if self._is_lost or (not self.is_first and time.monotonic() - self._heard > self._timeout):
            return Failure(f"The first node, at {self.address.host}:{self.address.port}, has ended or is cut off.")
        return None

    def raise_failure(self) -> None:
        if failure := self.failure:
            raise failure.error()

    def wait_for(self, key: str) -> Any:
        """There is no deadline, as the first node may take long to read its data or to write its results."""
        wait_until(lambda: self.get(key) or self.get(END) or self.failure, float("inf"))
        self.raise_failure()
        if self.get(key) is None:
            raise OTXError("The first node has finished without this one. Give every node the same --world-size.")
        return self.get(key)

    def close(self, error: BaseException | None = None, others: int = 0) -> None:
        """Report any error. The first node gives the commands that have come, or `others`, a moment to hear of it."""
        if error is not None:
            self.fail(Failure.of_error(error, "The command"))
        if failure := self.failure:
            failure.write_error_file()
        if self.is_first:
            self.post(END, True)
        wait_until(lambda: END in self._agreed or self._is_lost, PARTING_SECONDS)
        self._closing.set()
        self._thread.join(1)
        if self.is_first and not self._is_lost and not self._thread.is_alive():
            add = self._store.add
            wait_until(lambda: add("left", 0) >= max(others, add("came", 0)), PARTING_SECONDS if others else 2)
        del self._store  # which frees the port

    def _exchange(self) -> None:
        store = self._store
        try:
            store.add("came", int(not self.is_first))
            while END not in self._agreed and not self._closing.wait(POLL_SECONDS):
                has_ended = END in self._posted or store.check([END])  # asked first, so that no failure is missed
                for key in (SETUP, FAILURE, END) if has_ended else (SETUP, FAILURE):
                    if key not in self._agreed and (key in self._posted or store.check([key])):
                        self._agreed[key] = json.loads(store.compare_set(key, "", json.dumps(self._posted.get(key))))
                self._heard = time.monotonic()
            store.add("left", int(not self.is_first))
        except distributed.DistError:
            self._is_lost = END not in self._agreed


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _connect(address: StoreAddress, endpoint: str) -> distributed.Store:
    """torch's client would wait too, but deaf to signals, and with a page of warnings for each attempt."""
    deadline = time.monotonic() + (timeout := timeout_seconds())
    while True:
        try:
            with socket.create_connection((address.host, address.port), max(0.1, deadline - time.monotonic())) as probe:
                reached = probe.getpeername()[0]
            store, reason = address.connect(), "it runs a training that has all its ranks"
            if not store.check([STARTED]):
                if not is_loopback(reached):
                    store.set(FIRST_NODE, reached)
                return store
        except (OSError, distributed.DistError) as error:  # a name too may be known only once its node is up
            reason = getattr(error, "strerror", None) or str(error)
        if time.monotonic() > deadline:
            raise OTXError(
                f"After {timeout:g} s, the first node does not answer at {endpoint} ({reason}). Check that it was "
                "started and --rdzv-endpoint names it, or raise TORCH_DIST_TIMEOUT."
            )
        time.sleep(0.25)
