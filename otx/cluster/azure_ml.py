"""Azure ML, through azure-ai-ml. The data and the code are uploaded, and the run's folder lies in a datastore."""

import io
import logging
import shlex
import shutil
import sys
import tempfile
from contextlib import AbstractContextManager, redirect_stdout
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from otx.api.errors import InputError, OTXError
from otx.api.utils.importing import import_extra
from otx.api.utils.values import JsonObject
from otx.cluster import node
from otx.cluster.jobs import ACTIVE, CANCELLED, FAILED, QUEUED, RUNNING, SUCCEEDED, Backend, Log
from otx.experiments.remote import explaining_errors
from otx.experiments.run.config import CONFIG_FILES
from otx.experiments.run.files import METRICS_FILE, REPLACEMENT, RunOutput, is_run_file
from otx.experiments.run.submission import CODE, RECORD, AzureSettings, Submission
from otx.runtime.files import write_bytes
from otx.runtime.inputs import walk_files

logger = logging.getLogger(__name__)

_STATES = {
    **dict.fromkeys(["NotStarted", "Queued", "Starting", "Preparing", "Provisioning", "Paused"], QUEUED),
    **{"Completed": SUCCEEDED, "Canceled": CANCELLED, "Failed": FAILED, "NotResponding": FAILED},
}
_REQUIRED = ("subscription_id", "resource_group", "workspace", "compute", "image")
_BACKSTOP_SECONDS = 600  # the job stops itself at its limit, with a checkpoint; the service does so this much later
_FETCHED = "fetched"


class AzureML(Backend):
    settings: AzureSettings

    def __init__(self, job: Submission) -> None:
        super().__init__(job)
        # Azure mounts each job's inputs somewhere new. Links give them the same paths in each attempt and on each node.
        links = PurePosixPath("/tmp", job.id)
        job.moves = {path: str(links / f"input_{n}" / Path(path).name) for n, path in enumerate(self.job.inputs)}
        job.moves |= {job.output: str(links / "run"), str(job.code_copy): str(links / CODE)}

    def describe(self) -> str:
        self._validate(self._define_job())
        return yaml.safe_dump(self._define_job(), sort_keys=False, allow_unicode=True, width=1000)

    def check(self) -> None:
        self._validate(self._define_job())
        if self.job.fans_out and self.settings.num_nodes > 1:
            raise InputError(
                "Jobs of Azure ML share no live folder, so trials and folds cannot spread over nodes there. Leave out "
                "--num-nodes: they then run side by side on the --gpus or --processes of one."
            )
        for path in map(Path, self.job.inputs):
            is_uploaded = self._locate_copy(path) == str(path)
            if is_uploaded and (path / ".gitignore").exists() and not (path / ".amlignore").exists():
                raise InputError(f"{path}: Azure would leave out what its .gitignore names. Add an empty .amlignore.")
        with self._asking():
            compute = self._client.compute.get(self.settings.compute)
        if self.job.nodes > (most := getattr(compute, "max_instances", None) or self.job.nodes):
            raise InputError(f"The compute {self.settings.compute} has at most {most} nodes. Lower --num-nodes.")

    def submit(self) -> str:
        with tempfile.TemporaryDirectory(prefix="otx-upload-") as upload:
            shutil.copy(self.job.folder / RECORD, upload)
            if self.job.code_copy.is_dir():
                shutil.copytree(self.job.code_copy, Path(upload, CODE))
            job = self._validate(self._define_job() | {"code": upload})
            with self._asking():
                created = self._client.jobs.create_or_update(job)
        logger.info("The job's page is %s", created.studio_url)
        return created.name

    def cluster_state(self) -> str | None:
        with self._asking():
            return _STATES.get(self._client.jobs.get(self.job.handle).status, RUNNING)

    def cancel(self) -> None:
        with self._asking():
            self._client.jobs.begin_cancel(self.job.handle)

    def fetch(self) -> None:
        job = self.job
        if (job.folder / _FETCHED).exists() or not job.handle:
            return
        with tempfile.TemporaryDirectory(dir=job.folder) as name:
            with self._asking():
                self._client.jobs.download(job.handle, download_path=name)
                self._client.jobs.download(job.handle, download_path=name, output_name="run")
            for log in Path(name).glob("artifacts/user_logs/*.txt"):
                log.replace(job.folder / f"{log.stem}.log")
            self._put_in_place(Path(name, "named-outputs", "run"))
        if job.outcome():  # this attempt's last file, so all the others have come too
            (job.folder / _FETCHED).touch()
        elif self.state() == SUCCEEDED:
            raise OTXError(
                f"The job {job.id} has succeeded, but Azure ML gave none of its results. Check that you may read "
                f"otx/{job.id}/ in the datastore {self.settings.datastore}, then run: otx jobs results {job.id}"
            )

    def _put_in_place(self, fetched: Path) -> None:
        home = Path(self.job.output)
        target = home / REPLACEMENT if (home / REPLACEMENT).is_dir() else home
        with RunOutput(home, force=True, resumes=target == home) as output:
            output.begin(target)
            for path in walk_files(fetched) if fetched.is_dir() else ():
                name = path.relative_to(fetched).as_posix()
                if name in CONFIG_FILES:  # the settings that are here already name this machine's paths
                    continue
                if is_run_file(name):
                    output.write(target, {name: path.read_bytes()})
                else:  # the job's own records
                    write_bytes(home / name, path.read_bytes())
            if target != home and (target / METRICS_FILE).is_file():
                output.finish(target)

    def show_log(self, output: Log, follow: bool) -> None:
        if self.state() not in ACTIVE:
            self.fetch()
            super().show_log(output, follow=False)
        elif not follow:
            raise InputError("Azure ML gives the log of a job that has not ended only as a stream. Add --follow.")
        else:
            failed = import_extra("azure.ai.ml.exceptions", "azureml").JobException
            with self._asking(), redirect_stdout(_Lines(output)):  # the SDK can only print it
                try:
                    self._client.jobs.stream(self.job.handle)
                except failed as error:  # which is how it reports a failed job, and Ctrl-C
                    if isinstance(error.__cause__, KeyboardInterrupt):
                        raise error.__cause__ from None
                    print(error)  # noqa: T201
            super().show_log(lambda _: None, follow=True)  # the stream can end before the job has

    def _define_job(self) -> JsonObject:
        job, settings = self.job, self.settings
        if missing := [f"azureml.{name}" for name in _REQUIRED if not getattr(settings, name)]:
            raise InputError(f"Submitting to Azure ML needs {', '.join(missing)}. Set them in a --config file.")
        inputs = {f"input_{number}": path for number, path in enumerate(self.job.inputs)}
        mounts = {path: f'"${{{{inputs.{name}}}}}"' for name, path in inputs.items()}
        mounts |= {job.output: '"${{outputs.run}}"', str(job.code_copy): CODE}
        pairs = " ".join(f"{shlex.quote(job.moves[path])} {mount}" for path, mount in mounts.items())
        stored = f"azureml://datastores/{settings.datastore}/paths/otx/{job.id}/"
        definition = {
            "type": "command",
            "name": job.name,
            "experiment_name": settings.experiment,
            "tags": dict.fromkeys(job.tags, "") | {"recovery_id": job.id},
            "command": f"{settings.python or 'python'} -u -P -m {node.__name__} {RECORD} {pairs}",
            "environment": settings.image if settings.image.startswith("azureml:") else {"image": settings.image},
            "environment_variables": settings.env,
            "compute": f"azureml:{settings.compute}",
            "resources": {"instance_count": job.nodes},
            "inputs": {name: self._define_input(Path(path)) for name, path in inputs.items()},
            "outputs": {"run": {"type": "uri_folder", "mode": "rw_mount", "path": stored}},
        }
        if job.nodes > 1:
            definition["distribution"] = {"type": "pytorch", "process_count_per_instance": 1}
        if settings.max_run_duration:
            definition["limits"] = {"timeout": round(settings.max_run_duration) + _BACKSTOP_SECONDS}
        return definition

    def _define_input(self, path: Path) -> dict[str, str]:
        kind = "uri_file" if path.is_file() else "uri_folder"
        return {"type": kind, "mode": "download", "path": self._locate_copy(path)}

    def _locate_copy(self, path: Path) -> str:
        copies = {Path(local).resolve(): uri for local, uri in self.settings.data.items()}
        return copies.get(path.resolve(), str(path))

    def _validate(self, definition: dict[str, object]) -> Any:
        """The SDK's object for the job, which its own schema has checked without the service."""
        load_job = import_extra("azure.ai.ml", "azureml").load_job
        try:
            return load_job(io.StringIO(yaml.safe_dump(definition)))
        except Exception as error:  # it wraps its schema's errors in several ways
            raise InputError(f"Azure ML's schema refuses the job. Check the azureml settings.\n{error}") from None

    @cached_property
    def _client(self) -> Any:
        credential = import_extra("azure.identity", "azureml").DefaultAzureCredential()
        scope = self.settings.subscription_id, self.settings.resource_group, self.settings.workspace
        return import_extra("azure.ai.ml", "azureml").MLClient(
            credential, *scope, enable_telemetry=False, show_progress=False
        )

    def _asking(self) -> AbstractContextManager[None]:
        subject = f"The Azure ML workspace {self.settings.workspace} did not do as asked"
        return explaining_errors(OTXError, subject, "Check the azureml settings, and sign in with `az login`.")


class _Lines(io.StringIO):
    """Stands in for standard output, and hands on each whole line."""

    def __init__(self, output: Log) -> None:
        super().__init__()
        self._output, self._real, self._rest = output, sys.stdout, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        with redirect_stdout(self._real):
            for line in lines:
                self._output(line)
        return len(text)
