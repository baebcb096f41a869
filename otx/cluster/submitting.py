"""From a run's checked settings to a job in a cluster's queue."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import textwrap
from datetime import datetime
from pathlib import Path

import yaml

from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.api.templates import find_template
from otx.api.utils.importing import import_extra
from otx.api.utils.secrets import holds_secret, redacted, secret_variables_in
from otx.cluster.code_copy import copy_code, list_code_files
from otx.cluster.jobs import ACTIVE, QUEUED, Backend, JobRun, Log, create_backend, wait_for
from otx.cluster.node import pytest_words
from otx.experiments.remote import is_url
from otx.experiments.run.config import HOOKS, encode_config, flag_of
from otx.experiments.run.directory import RunDirectory
from otx.experiments.run.files import RunOutput
from otx.experiments.run.provenance import read_git_state
from otx.experiments.run.submission import JOB_FOLDER, JUNIT, RECORD, JobSettings, Section, Submission, index_folder
from otx.experiments.run.tuning import find_space_file
from otx.runtime.files import check_folder_writable
from otx.runtime.output import Output, find_names
from otx.training.distributed.payload import find_paths, with_moves
from otx.training.job import Job

DRY_RUN = "not submitted"
_CODE_KEY = "extra_code_directory"
_CODE_FILES = (".py", ".yaml", ".yml")  # hooks and templates travel; weights and annotations are inputs
_BAD_USAGE, _NO_TESTS = 4, 5  # of pytest


def submit_run(run: RunDirectory, checked: Job, cluster: Section, settings: JobSettings, output: Log) -> JobRun:
    """Hand a run that this machine has checked to the cluster."""
    config, new_id = run.config, f"otx-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    job = Submission(new_id, cluster, settings, str(run.home.absolute()), _build_job_entries(run, checked))
    if run.earlier and not run.is_in_place:
        raise InputError("A submitted run goes on only in its own folder. Leave out --output.")
    earlier = Submission.latest_in(run.home)
    if earlier and (state := create_backend(earlier).state()) in ACTIVE:
        advice = f"Wait for it, or end it with `otx jobs cancel {earlier.id}`."
        raise InputError(f"{earlier.output}: its job {earlier.id} is still {state}. {advice}")
    if earlier and run.is_in_place:
        job.id, job.attempt = earlier.id, earlier.attempt + 1
        job.code_source, job.pytest_mark = earlier.code_source, earlier.pytest_mark
    job.pytest_mark = config.pytest_mark or job.pytest_mark
    job.replaces_remote = bool(run.upload and run.upload.replaces)
    code = _gather_inputs(job)
    backend = create_backend(job)
    if config.dry_run:
        for line in _describe(backend).splitlines():
            output(line)
        return JobRun.of(job, DRY_RUN)

    check_folder_writable(index_folder())
    backend.check()
    _write_job(job, code, run.output, is_new=not run.is_in_place)
    job.register()
    enqueue(backend)
    if run.workspace:
        run.make_workspace()
        run.workspace.mark_latest(run.home)
    output(f"Submitted to {job.backend} as {job.handle}. Recovery id: {job.id}")
    return wait_for(backend, output) if config.wait else JobRun.of(job, QUEUED)


def _build_job_entries(run: RunDirectory, job: Job) -> dict[str, object]:
    """The settings with which a cluster does the run in our place."""
    config, entries = run.config, run.config.entries(run.template)
    if not run.options.resume_from:  # values derived from a checkpoint, such as its input size, would count as changes
        entries |= job.metadata.parameters
    for name in HOOKS:
        if getattr(config, name) and entries[name] is None:
            raise InputError(f"A job cannot import this {name}. Name it as file.py:function.")
    for name in ("load_weights", "remote_dir"):
        if is_url(url := getattr(config, name)) and redacted(url) != url:
            raise InputError(
                f"{flag_of(name)} has a login or a query, which cannot be saved with a job. Take it out, and give the "
                "job its credentials as docs/clusters.md says under Secrets."
            )
    space = find_space_file(run) if config.enable_hpo else None  # a job does not run in the workspace
    return entries | {
        "hpo_config": space and str(space),
        "run_id": config.run_id,
        "remote_dir": run.upload and run.upload.remote.url,
    }


def _gather_inputs(job: Submission) -> list[Path] | None:
    """Note in the job what its nodes will read. Gives the files of code to copy, unless the copy stays as it is."""
    _refuse_secrets(job)
    if job.gpus:  # the cluster chooses which
        job.config["gpus"] = ",".join(map(str, range(job.gpus)))
    stated, code = job.config.get(_CODE_KEY), None
    if stated and Path(stated).resolve() != job.code_copy.resolve():
        job.code_source = stated
    if stated and job.code_source and Path(job.code_source).is_dir():  # a recovery takes the code as it is now
        code = _take_code(job, Path(job.code_source))
    if job.pytest_mark:
        _check_tests(job.pytest_mark, stated and (job.code_copy if code is None else job.code_source))
    paths = dict.fromkeys(path for paths in find_paths(job.config).values() for path in paths)
    job.inputs = [path for path in paths if Path(path).exists() and not Path(path).is_relative_to(job.code_copy)]
    source = job.code_source and read_git_state(Path(job.code_source))
    job.origin = {"git": read_git_state(Path.cwd()), "extra_code_git": source}
    return code


def _describe(backend: Backend) -> str:
    job = backend.job
    settings = yaml.safe_dump(job.config, sort_keys=False, allow_unicode=True)
    line = f"otx train --output {shlex.quote(job.output)}"
    tests = f", and then pytest -m {shlex.quote(job.pytest_mark)}" if job.pytest_mark else ""
    comment = textwrap.indent(f"Each node runs `{line}`{tests}. The settings:\n{settings}", "# ")
    return redacted(f"{backend.describe()}\n{comment}")


def _write_job(job: Submission, code: list[Path] | None, run: RunOutput, is_new: bool) -> None:
    home, place = Path(job.output), run.place_for_new_run()
    copy = job.code_copy.relative_to(home).as_posix()
    with Output(home, "train-job", force=True) as files:
        earlier = {path.parent: Submission.read(path) for path in home.glob(f"{JOB_FOLDER}/attempt-*/{RECORD}")}
        had_code = any(each.config.get(_CODE_KEY) for each in earlier.values())
        had_tests = any(each.pytest_mark for each in earlier.values())
        # What the cluster wrote is on no list, so the attempts' records vouch for it.
        patterns = [f"{copy}/**"] * had_code + [JUNIT] * had_tests
        files.manifest.record(set(find_names(home, patterns)) - files.manifest.hashes.keys())
        files.keep(files.manifest.hashes)
        if job.folder not in earlier:
            files.check_folder(job.folder.relative_to(home).as_posix() if earlier else JOB_FOLDER)
        if job.pytest_mark:
            files.check(JUNIT)
        if code is not None or (is_new and had_code and not job.config.get(_CODE_KEY)):
            files.check_folder(copy)
            shutil.rmtree(job.code_copy, ignore_errors=True)
        for folder in earlier if is_new else ():
            shutil.rmtree(folder, ignore_errors=True)
        files.remove([JUNIT])
        job.save()  # first, as it shows whose the copy is
        if job.code_source and code is not None:
            copy_code(Path(job.code_source), code, job.code_copy)
            files.manifest.record(copied := find_names(home, [f"{copy}/**"]))
            files.keep(copied)
    if is_new:  # the job resumes from these settings, and so leaves an earlier run until it has finished
        with run:
            run.discard_replacement()
            run.write(place, encode_config(job.config))


def _take_code(job: Submission, source: Path) -> list[Path]:
    """The files to copy. The job's settings are pointed at the copy."""
    inputs = [path for name, paths in find_paths(job.config).items() if name != _CODE_KEY for path in paths]
    data = [path for path in inputs if Path(path).is_dir() or not path.lower().endswith(_CODE_FILES)]
    files = list_code_files(source, [*data, job.output, str(job.code_copy.parent)])
    copied = {path.resolve() for path in files}
    template = find_template(job.config["template"]).model_template_path
    for path in map(Path, {template, *inputs} - set(data)):
        if path.resolve().is_relative_to(source.resolve()) and path.resolve() not in copied:
            raise InputError(
                f"{path}: is needed by the job, but is hidden or ignored by git, so it would not be copied. "
                "Rename it, or take it out of .gitignore."
            )
    job.config = with_moves(job.config, {path: path for path in data} | {str(source): str(job.code_copy)})
    return files


def _check_tests(mark: str, code: str | Path | None) -> None:
    if not code:
        raise InputError("--pytest-mark runs the tests that travel with the job. Give --extra-code-directory.")
    import_extra("pytest", "testing")
    command = [sys.executable, "-B", *pytest_words(mark), "--collect-only", "--quiet"]
    found = subprocess.run(command, cwd=code, capture_output=True, text=True, env=os.environ | {"PYTEST_ADDOPTS": ""})
    # Any other fault may be this machine's alone, such as a module that only the nodes have.
    if found.returncode == _NO_TESTS or (found.returncode == _BAD_USAGE and "'-m'" in found.stderr):
        raise InputError(f"{code}: has no test for --pytest-mark '{mark}'. {found.stderr.strip()}")


def enqueue(backend: Backend) -> None:
    job = backend.job
    _refuse_secrets(job)  # a trial's job has the settings of a record, which an earlier otx may have written
    job.save()
    try:
        job.handle = backend.submit()
    except Exception as error:
        if not job.part:
            error.args = (f"{error}\nTo try again: otx train --run-recovery-id {job.id}",)
        raise
    job.save()


def _refuse_secrets(job: Submission) -> None:
    """The record is for all who can read the run, and clusters show a job's tags and script to their other users."""
    for key, value in vars(job.settings).items():  # they may come from a record, which is opened unchecked
        try:
            job.settings.check_no_secret(key, value)
        except ValueError as error:
            where = f"In the job of {job.output}, {job.backend}.{key}"
            raise InputError(f"{where} {error} Then give the new {key} in a --config file.") from None
    for name, value in flatten(job.config).items():
        texts = map(str, value if isinstance(value, list) else [value])
        if any(holds_secret(text) or (name == "tag" and secret_variables_in(text)) for text in texts):
            raise InputError(f"{name} would save a secret with the job. Take it out. {job.settings.secret_advice}")
