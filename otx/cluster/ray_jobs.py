"""Ray, through Ray Jobs. The nodes read and write the run's folder, and the data, where they lie."""

import json
import os
import shlex
import socket
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from otx.api.errors import InputError, OTXError
from otx.api.utils.importing import import_extra
from otx.api.utils.secrets import holds_secret
from otx.api.utils.values import JsonObject
from otx.cluster.jobs import CANCELLED, FAILED, QUEUED, RUNNING, SUCCEEDED, Backend, Log
from otx.experiments.remote import explaining_errors
from otx.experiments.run.submission import RECORD, RaySettings

DRIVER, REPORT, PLACED = "otx.cluster.ray_driver", "otx-nodes:", "placed"
_STATES = {"PENDING": QUEUED, "RUNNING": RUNNING, "SUCCEEDED": SUCCEEDED, "FAILED": FAILED, "STOPPED": CANCELLED}
# Ray kills a job three seconds after it has asked it to stop, which is too soon for a checkpoint.
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_JOB_STOP_WAIT_TIME_S": "120"}
_LOOK_SECONDS = 180


class RayJobs(Backend):
    settings: RaySettings

    def describe(self) -> str:
        import_extra("ray.job_submission", "ray")
        job = {"address": self._address, **self._request(), "nodes": self.job.nodes, "each": self.bundle}
        return yaml.safe_dump(job, sort_keys=False, allow_unicode=True, width=1000)

    def check(self) -> None:
        self.job.settings = replace(self.settings, address=self._address)  # for later commands, in other shells
        output = Path(self.job.output)
        nearest = next(folder for folder in (output, *output.parents) if folder.exists())
        with tempfile.NamedTemporaryFile(prefix=".otx-seen-", dir=nearest) as marker:
            nodes = self._look_at([*self.job.inputs, marker.name])
        fit = [each for each in nodes if all(each["resources"].get(name, 0) >= n for name, n in self.bundle.items())]
        for each in nodes:
            unseen = [path for path in each["unseen"] if each in fit or (each["is_head"] and path == marker.name)]
            if unseen:
                raise InputError(
                    f"{output if unseen[0] == marker.name else unseen[0]}: the Ray node {each['address']} does not see "
                    "it. Put the data and the output on storage that this machine and the nodes mount at one path."
                )
        if len(fit) < self.job.nodes and not self.settings.autoscaling:
            raise InputError(
                f"The job needs {self.job.nodes} nodes with {self.bundle} each, but the Ray cluster has {len(fit)}. "
                "Ask for less, as with ray.cpus_per_rank, or set ray.autoscaling if the cluster grows on demand."
            )

    def submit(self) -> str:
        with self._asking():
            return self._client.submit_job(**self._request())

    def cluster_state(self) -> str | None:
        with self._asking():
            try:
                state = _STATES[self._client.get_job_status(self.job.handle).value]
            except RuntimeError as error:
                if "status code 404" in str(error):
                    return None
                raise
        # To Ray, a job runs as soon as its driver does, which may then wait for nodes.
        return QUEUED if state == RUNNING and not (self.job.folder / PLACED).exists() else state

    def cancel(self) -> None:
        with self._asking():
            self._client.stop_job(self.job.handle)

    def show_log(self, output: Log, follow: bool) -> None:
        super().show_log(output, follow)
        if not self.job.outcome() and self.state() == FAILED:  # so the fault is Ray's or the driver's
            with suppress(OTXError), self._asking():
                for line in (self._client.get_job_info(self.job.handle).message or "").splitlines():
                    output(line)

    @property
    def bundle(self) -> dict[str, float]:
        """What the job takes of each of its nodes."""
        wanted = {"CPU": self.job.cpus_per_rank * self.job.ranks, "GPU": self.job.gpus} | self.settings.resources
        return {name: amount for name, amount in wanted.items() if amount}

    def _request(self) -> JsonObject:
        return {
            "submission_id": self.job.name,
            "entrypoint": self._entrypoint("run", str(self.job.folder / RECORD)),
            "runtime_env": {"env_vars": _ENVIRONMENT | self.settings.env},
            "metadata": {"job_name": self.job.name, "tags": ",".join(self.job.tags)},
        }

    def _entrypoint(self, *words: str) -> str:
        return f"exec {self.settings.python or 'python'} -u -P -m {DRIVER} {shlex.join(words)}"

    def _look_at(self, paths: list[str]) -> list[JsonObject]:
        """Ask every node, through a job that reserves nothing and is deleted afterwards."""
        request = self._request() | {"entrypoint": self._entrypoint("look", *paths), "submission_id": None}
        with self._asking():
            handle, deadline = self._client.submit_job(**request), time.monotonic() + _LOOK_SECONDS
            try:
                while not self._client.get_job_status(handle).is_terminal() and time.monotonic() < deadline:
                    time.sleep(0.3)
                log = self._client.get_job_logs(handle)
            finally:
                self._client.stop_job(handle)
                with suppress(RuntimeError):  # it has not stopped yet
                    self._client.delete_job(handle)
        if REPORT not in log:
            raise OTXError(
                "The Ray cluster cannot run otx, so the job was not submitted. Install otx on its nodes, or set "
                f"ray.python. It said:\n{log[-1000:].strip() or f'nothing for {_LOOK_SECONDS} s.'}"
            )
        return json.loads(log.rpartition(REPORT)[2].splitlines()[0])

    @cached_property
    def _address(self) -> str:
        # Ray lets either variable win over the address that it is given.
        stated = self.settings.address and ("" if "://" in self.settings.address else "http://") + self.settings.address
        for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):
            if value := os.environ.get(name):
                if holds_secret(value):  # that of the settings is checked already
                    advice = "Take it out, and give it to Ray through RAY_JOB_HEADERS."
                    raise InputError(f"{name} has a login, which would be saved with the run. {advice}")
                if stated and value.rstrip("/") != stated.rstrip("/") and not self.job.part:
                    raise InputError(f"{name} is {value}, but the job's cluster is {stated}. Unset {name}.")
                return value
        return stated or "http://127.0.0.1:8265"

    @cached_property
    def _client(self) -> Any:
        client_class = import_extra("ray.job_submission", "ray").JobSubmissionClient
        import_extra("aiohttp", "ray")  # which a plain `pip install ray` lacks
        parts = urlsplit(self._address)
        if parts.scheme in ("http", "https"):  # Ray's client has no timeout
            socket.create_connection((parts.hostname, parts.port or socket.getservbyname(parts.scheme)), 10).close()
        return client_class(self._address)

    def _asking(self) -> AbstractContextManager[None]:
        advice = "Check that the cluster is up, and that ray.address is its dashboard's."
        return explaining_errors(OTXError, f"Ray at {self._address} does not answer as it should", advice)
