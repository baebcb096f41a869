"""Slurm, through submitit. The nodes read and write the run's folder, and the data, where they lie."""

import json
import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from otx.api.errors import InputError, OTXError
from otx.api.utils.importing import import_extra
from otx.cluster import node
from otx.cluster.jobs import CANCELLED, FAILED, QUEUED, RUNNING, SUCCEEDED, TIMED_OUT, Backend
from otx.experiments.run.submission import RECORD, SlurmSettings
from otx.training.distributed.environment import setting_variables

_STATES = {
    **dict.fromkeys(["FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "SPECIAL_EXIT"], FAILED),
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"], QUEUED),
    **{"COMPLETED": SUCCEEDED, "CANCELLED": CANCELLED, "TIMEOUT": TIMED_OUT, "DEADLINE": TIMED_OUT},
}
_EACH_NODES_OWN = ("/tmp", "/var/tmp", "/dev/shm", "/run")
_OURS = ("nodes", "ntasks", "ntasks_per_node", "time", "output", "error", "array", "wrap")
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}  # the others are named as their options
_PATIENCE_SECONDS = 120


def _import_submitit() -> ModuleType:
    """Unless told otherwise, importing it configures logging, which closes every handler of the host."""
    with setting_variables({"SUBMITIT_LOG_LEVEL": "NOCONFIG"}):
        return import_extra("submitit", "slurm")


class Slurm(Backend):
    settings: SlurmSettings

    def describe(self) -> str:
        slurm = _import_submitit().slurm.slurm
        command = f"{self._python} -u -m submitit.core._submit {shlex.quote(str(self.job.folder))}"
        # An executor would refuse to exist on a machine without Slurm.
        return slurm._make_sbatch_string(command, self.job.folder, **self._parameters())

    def check(self) -> None:
        script = self.describe()
        if unset := [name for name in self.settings.pass_env if name not in os.environ]:
            raise InputError(f"pass_env names {unset[0]}, which is not set here. Set it, or take it off the list.")
        if " is UP" not in (ping := _ask("scontrol", "ping")).stdout:
            raise OTXError(f"Slurm does not answer, so nothing was submitted: {_quote_output(ping)}")
        self._check_shared([*self.job.inputs, self.job.output])
        if (trial := _ask(*_make_sbatch_command(script), "--test-only", script=script)).returncode:
            raise InputError(
                f"Slurm would refuse this job: {_quote_output(trial)} Change the slurm settings or --num-nodes."
            )

    def submit(self) -> str:
        submitit = _import_submitit()

        class Executor(submitit.SlurmExecutor):  # type: ignore[name-defined]
            def _make_submission_command(self, script: Path) -> list[str]:
                return [*_make_sbatch_command(script.read_text()), str(script)]

        executor = Executor(self.job.folder, python=self._python)
        executor.update_parameters(**self._parameters())
        try:
            return executor.submit(node.main, str(self.job.folder / RECORD)).job_id
        except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
            raise OTXError(f"Slurm did not take the job: {error}") from None

    def cluster_state(self) -> str | None:
        # submitit asks only sacct, which many sites run without. The name guards against an id that was used again.
        job = [f"--jobs={self.job.handle}", f"--name={self.job.name}", "--noheader"]
        queue = _ask("squeue", *job, "--states=all", "--format=%T")
        if queue.returncode and "Invalid job id" not in queue.stderr:
            raise OTXError(f"Slurm does not answer: {_quote_output(queue)}")
        words = queue.stdout.split()
        if not words and shutil.which("sacct"):
            accounts = _ask("sacct", *job, "--allocations", "--parsable2", "--format=State")
            words = [] if accounts.returncode else accounts.stdout.split()
        return _STATES.get(words[0], RUNNING) if words else None

    def cancel(self) -> None:
        if (answer := _ask("scancel", self.job.handle)).returncode:
            raise OTXError(f"Slurm did not cancel job {self.job.handle}: {_quote_output(answer)}")

    @property
    def _python(self) -> str:
        return self.settings.python or shlex.quote(sys.executable)

    def _parameters(self) -> dict[str, Any]:
        job, settings = self.job, self.settings
        if not job.output.isprintable() or set(job.output) & set("%\\"):
            raise InputError(f"{job.output!r}: Slurm cannot log to a path with % or \\ in it. Choose another output.")
        options = {
            name.replace("-", "_"): True if value in ("true", "") else value for name, value in settings.options.items()
        }
        for name in options.keys() & {*_OURS, "job_name"}:
            raise InputError(f"slurm.options cannot set {name}, which otx sets from its own flags. Leave it out.")
        cpus = job.cpus_per_rank * job.ranks
        threads = {"OMP_NUM_THREADS": str(job.cpus_per_rank)}
        return {
            "job_name": job.name,
            "nodes": job.nodes,
            "ntasks_per_node": 1,
            "cpus_per_task": cpus,
            "gpus_per_node": None if {"gres", "gpus"} & options.keys() else job.gpus or None,
            "comment": ",".join(json.dumps(tag, ensure_ascii=False)[1:-1] for tag in job.tags) or None,
            **{name: getattr(settings, name) or None for name in ("partition", "account", "qos", "constraint", "mem")},
            # Without one, the partition's limit applies; submitit's own is five minutes.
            "time": math.ceil(settings.max_run_duration / 60) or None,
            "wckey": None,
            "stderr_to_stdout": True,
            "setup": [
                *(f"export {name}={shlex.quote(value)}" for name, value in (threads | settings.env).items()),
                *settings.setup,
            ],
            "srun_args": [f"--cpus-per-task={cpus}"],  # which srun does not inherit in Slurm 22.05
            # submitit's early SIGUSR2 would open a debugger. The run stops on the SIGTERM that comes at the limit.
            "additional_parameters": {"signal": "CONT@0"} | options,
        }

    def _check_shared(self, paths: Sequence[str]) -> None:
        """Only a job could look, and it might wait for hours. So this goes by the settings, or by custom."""
        shared = [Path(folder).expanduser().resolve() for folder in self.settings.shared_folders]
        hosts = {name.partition(".")[0] for name in _ask("sinfo", "--noheader", "--Node", "--format=%n").stdout.split()}
        if not shared and hosts <= {socket.gethostname().partition(".")[0], "localhost"}:
            return
        for path in paths:
            within = Path(path).resolve().is_relative_to
            if not any(map(within, shared)) if shared else any(map(within, _EACH_NODES_OWN)):
                raise InputError(
                    f"{path}: is not on storage that the nodes share. Move it there, or if they do see it, list its "
                    "folder in slurm.shared_folders."
                )


def _make_sbatch_command(script: str) -> list[str]:
    """The command, without the variables that would change the job that the script describes."""
    # A new job must not inherit the shape of the one that submits it. submitit's own helper drops SLURM_CONF too.
    of_a_job = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if "SLURM_JOB_ID" in os.environ else ()
    names = [name for name in os.environ if name.startswith(of_a_job) and not name.startswith(_OF_THE_SITE)]
    names += ["RANK", "MASTER_ADDR", "MASTER_PORT"]
    # sbatch lets its variables, which sites set as defaults, win over a script's options.
    for option in re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE):
        names.append(_VARIABLES.get(option, f"SBATCH_{option.upper().replace('-', '_')}"))
    return ["env", *(word for name in names for word in ("-u", name)), "sbatch"]


def _ask(*words: str, script: str = "") -> subprocess.CompletedProcess[str]:
    if not shutil.which(words[0]):
        raise InputError(f"There is no {words[0]} on this machine. Run the command on a login node of the cluster.")
    quiet = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    try:
        return subprocess.run(words, input=script, capture_output=True, text=True, timeout=_PATIENCE_SECONDS, env=quiet)
    except subprocess.TimeoutExpired:
        raise OTXError(f"Slurm does not answer: {words[0]} took more than {_PATIENCE_SECONDS} s.") from None


def _quote_output(answer: subprocess.CompletedProcess[str]) -> str:
    return " ".join(f"{answer.stdout} {answer.stderr}".replace("*", "").split()).rstrip(".") + "."
