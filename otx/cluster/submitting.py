"""From a run's checked settings to a job in a cluster's queue."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import yaml

from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.api.templates import find_template
from otx.api.utils.importing import import_extra
from otx.api.utils.secrets import holds_secret, redacted, secret_variables_in
from otx.cluster.backend import Backend, create_backend
from otx.cluster.code_copy import copy_code, list_code_files
from otx.cluster.node import pytest_words
from otx.experiments.run.config import encode_config
from otx.experiments.run.files import RunOutput
from otx.experiments.run.provenance import read_git_state
from otx.experiments.run.submission import ACTIVE, CODE, JOB_FOLDER, JUNIT, RECORD, Submission, index_folder
from otx.runtime.files import check_folder_writable
from otx.runtime.output import Output, find_names
from otx.training.distributed.payload import find_paths, with_moves

_CODE_KEY, _CODE_FOLDER = "extra_code_directory", f"{JOB_FOLDER}/{CODE}"
_CODE_FILES = (".py", ".yaml", ".yml")  # hooks and templates travel; weights and annotations are inputs
_BAD_USAGE, _NO_TESTS = 4, 5  # of pytest


class Draft:
    """A job that is not submitted yet, and has written nothing."""

    def __init__(self, job: Submission) -> None:
        self.job, self._copy = job, Path(job.output, JOB_FOLDER, CODE)
        self._files: list[Path] | None = None
        _refuse_secrets(job)
        if job.gpus:  # the cluster chooses which
            job.config = job.config | {"gpus": ",".join(map(str, range(job.gpus)))}
        stated = job.config.get(_CODE_KEY)
        if stated and Path(stated).resolve() != self._copy.resolve():
            job.code_source = stated
        if stated and job.code_source and Path(job.code_source).is_dir():  # a recovery takes the code as it is now
            self._take_code(Path(job.code_source))
        if job.pytest_mark:
            self._check_tests(stated and (self._copy if self._files is None else job.code_source))
        paths = dict.fromkeys(path for paths in find_paths(job.config).values() for path in paths)
        job.inputs = [path for path in paths if Path(path).exists() and not Path(path).is_relative_to(self._copy)]
        source = job.code_source and read_git_state(Path(job.code_source))
        job.origin = {"git": read_git_state(Path.cwd()), "extra_code_git": source}
        self.backend = create_backend(job)

    def describe(self) -> str:
        settings = yaml.safe_dump(self.job.config, sort_keys=False, allow_unicode=True)
        line = f"otx train --output {shlex.quote(self.job.output)}"
        tests = f", and then pytest -m {shlex.quote(self.job.pytest_mark)}" if self.job.pytest_mark else ""
        comment = textwrap.indent(f"Each node runs `{line}`{tests}. The settings:\n{settings}", "# ")
        return redacted(f"{self.backend.describe()}\n{comment}")

    def submit(self, run: RunOutput, is_new: bool) -> Backend:
        job, output = self.job, Path(self.job.output)
        check_folder_writable(index_folder())
        self.backend.check()
        place = run.place_for_new_run()
        with Output(output, "train-job", force=True) as files:
            self._write_job(files, is_new)
        if is_new:  # the job resumes from these settings, and so leaves an earlier run until it has finished
            with run:
                run.discard_replacement()
                run.write(place, encode_config(job.config))
        job.register()
        enqueue(self.backend)
        return self.backend

    def _write_job(self, files: Output, is_new: bool) -> None:
        job, home = self.job, files.folder
        earlier = {path.parent: Submission.read(path) for path in home.glob(f"{JOB_FOLDER}/attempt-*/{RECORD}")}
        had_code = any(each.has_code for each in earlier.values())
        had_tests = any(each.pytest_mark for each in earlier.values())
        # What the cluster wrote is on no list, so the attempts' records vouch for it.
        patterns = [f"{_CODE_FOLDER}/**"] * had_code + [JUNIT] * had_tests
        files.manifest.record(set(find_names(home, patterns)) - files.manifest.hashes.keys())
        files.keep(files.manifest.hashes)
        if job.folder not in earlier:
            files.check_folder(job.folder.relative_to(home).as_posix() if earlier else JOB_FOLDER)
        if job.pytest_mark:
            files.check(JUNIT)
        if self._files is not None or (is_new and had_code and not job.has_code):
            files.check_folder(_CODE_FOLDER)
            shutil.rmtree(self._copy, ignore_errors=True)
        for folder in earlier if is_new else ():
            shutil.rmtree(folder, ignore_errors=True)
        files.remove([JUNIT])
        job.save()  # first, as it shows whose the copy is
        if job.code_source and self._files is not None:
            copy_code(Path(job.code_source), self._files, self._copy)
            files.manifest.record(copied := find_names(home, [f"{_CODE_FOLDER}/**"]))
            files.keep(copied)

    def _take_code(self, source: Path) -> None:
        job = self.job
        inputs = [path for name, paths in find_paths(job.config).items() if name != _CODE_KEY for path in paths]
        data = [path for path in inputs if Path(path).is_dir() or not path.lower().endswith(_CODE_FILES)]
        self._files = list_code_files(source, [*data, job.output, str(self._copy.parent)])
        copied = {path.resolve() for path in self._files}
        template = find_template(job.config["template"]).model_template_path
        for path in map(Path, {template, *inputs} - set(data)):
            if path.resolve().is_relative_to(source.resolve()) and path.resolve() not in copied:
                raise InputError(
                    f"{path}: is needed by the job, but is hidden or ignored by git, so it would not be copied. "
                    "Rename it, or take it out of .gitignore."
                )
        job.config = with_moves(job.config, {path: path for path in data} | {str(source): str(self._copy)})

    def _check_tests(self, code: str | Path | None) -> None:
        if not code:
            raise InputError("--pytest-mark runs the tests that travel with the job. Give --extra-code-directory.")
        import_extra("pytest", "testing")
        command = [sys.executable, "-B", *pytest_words(self.job.pytest_mark or ""), "--collect-only", "--quiet"]
        found = subprocess.run(
            command, cwd=code, capture_output=True, text=True, env=os.environ | {"PYTEST_ADDOPTS": ""}
        )
        # Any other fault may be this machine's alone, such as a module that only the nodes have.
        if found.returncode == _NO_TESTS or (found.returncode == _BAD_USAGE and "'-m'" in found.stderr):
            raise InputError(f"{code}: has no test for --pytest-mark '{self.job.pytest_mark}'. {found.stderr.strip()}")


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


def refuse_if_active(job: Submission | None) -> None:
    if job and (state := create_backend(job).state()) in ACTIVE:
        raise InputError(
            f"{job.output}: its job {job.id} is still {state}. Wait for it, or end it with `otx jobs cancel {job.id}`."
        )


def _refuse_secrets(job: Submission) -> None:
    """The record is for all who can read the run, and clusters show a job's tags and script to their other users."""
    job.settings.check_no_secrets(f"In the job of {job.output}, {job.backend}.")
    for name, value in flatten(job.config).items():
        texts = map(str, value if isinstance(value, list) else [value])
        if any(holds_secret(text) or (name == "tag" and secret_variables_in(text)) for text in texts):
            raise InputError(f"{name} would save a secret with the job. Take it out. {job.settings.secret_advice}")
