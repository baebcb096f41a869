"""Which files of a folder are a training run's, and replacing one run by another.

The folder may hold anything else too, as with `-o .`, so nothing but these files is ever removed or uploaded.
"""

import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from otx.algorithms.preparing import CHECKPOINT_FILE, WEIGHTS_FILE
from otx.algorithms.task import LABEL_ISSUES_FILE
from otx.api.errors import InputError
from otx.experiments.models import MODEL_LIST, read_list
from otx.experiments.outputs import write_files
from otx.experiments.run.config import CONFIG_FILES
from otx.experiments.run.provenance import RECORD_FILE, USAGE_FILE
from otx.experiments.run.submission import JOB_FOLDER, RECORD
from otx.experiments.tuning.training import FOLDS_FILE, SEARCH_FILE
from otx.runtime.output import Output, find_names

MODELS_FOLDER = "models"
SCHEMA_FILE = f"{MODELS_FOLDER}/label_schema.json"
METRICS_FILE = "metrics.json"
SUMMARY_FILE = "cli_report.log"
CHECK_FILE = "logs/check.json"
LOG_FILE = "logs/otx.log"
REPLACEMENT = ".replacement"  # where a forced run trains, until it is whole and takes the earlier one's place

_STAGES = (
    *("hpo/trial_*/**", "cross_validation/fold_*/**", "cross_validation/folds.csv"),
    *("cross_validation/predictions.json", SEARCH_FILE.as_posix(), FOLDS_FILE.as_posix()),
)
# A resume writes these anew, and reads or extends the others.
_RESULTS = (WEIGHTS_FILE.as_posix(), METRICS_FILE, SUMMARY_FILE, CHECK_FILE, LABEL_ISSUES_FILE, USAGE_FILE)
_STATE = (LOG_FILE, "logs/events.out.tfevents.*.otx", RECORD_FILE, SCHEMA_FILE, CHECKPOINT_FILE.as_posix())
_IN_PLACE = (*_STAGES, *_RESULTS, *_STATE)
_REPORTS = {"report.html": "mistakes.csv", "report_train.html": "mistakes_train.csv"}


class RunOutput(Output):
    """A run is written in place, so that it can be watched and resumed, unless it replaces another."""

    def __init__(self, folder: Path, force: bool, resumes: bool = False) -> None:
        self._resumes = resumes
        super().__init__(folder, "train", force or resumes)

    def inspect(self) -> None:
        super().inspect()
        if is_run(self.folder) and not self.manifest.path.exists():  # otx 0.2 kept no list
            self.manifest.claims = run_names(self.folder)
        try:
            self.check(*_RESULTS, *(() if self._resumes else (*CONFIG_FILES, *find_names(self.folder, _IN_PLACE))))
        except InputError as error:
            if is_run(self.folder) and not self.force:
                error.args = (f"{error} To go on with that run, use --resume-from {self.folder}.",)
            raise

    def __exit__(self, *_: object) -> None:
        """An earlier run stays, unless `finish` has replaced it."""
        self._cleanup.close()

    def place_for_new_run(self) -> Path:
        is_taken = is_run(self.folder) or find_names(self.folder, _IN_PLACE)
        return self.folder / REPLACEMENT if is_taken else self.folder

    def begin(self, path: Path) -> None:
        """Call it under the lock, with the folder that the run trains in."""
        self.force = True  # what may be replaced from here on is the run's own
        self.manifest.settle()
        if path == self.folder:
            self.manifest.claim(*_IN_PLACE)
        for leftover in (path / CHECKPOINT_FILE).parent.glob(".ranks-*"):  # of a run that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        for file in (path / CHECKPOINT_FILE, path / WEIGHTS_FILE):
            for leftover in file.parent.glob(f".{file.name}*.partial"):
                leftover.unlink()

    def write(self, path: Path, files: Mapping[str, bytes]) -> None:
        """Settings and models, which are listed at once. A resume has read the settings, so they may be edited ones."""
        if path == self.folder:
            self.check(*(name for name in files if name not in CONFIG_FILES))
        write_files(path, files)
        if path == self.folder:
            self.manifest.record(files)
            self.keep(files)

    def discard_replacement(self) -> None:
        shutil.rmtree(self.folder / REPLACEMENT, ignore_errors=True)

    def finish(self, path: Path) -> None:
        """Put the results in place, and with them a replacement that was trained in `path`."""
        if path == self.folder:
            self.commit()
            return
        for name in reversed(run_names(path)):
            self.add(name, path / name)
        self.commit()
        if (path / "logs").is_dir():  # with what trackers keep there
            shutil.copytree(path / "logs", self.folder / "logs", symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(path)


def is_run_file(name: str) -> bool:
    """By its path within the run's folder."""
    patterns = (*_IN_PLACE, *CONFIG_FILES, *_REPORTS, *_REPORTS.values(), f"{MODELS_FOLDER}/*")
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def run_names(folder: Path) -> list[str]:
    """Those that a resume needs come last."""
    names = [name for page, mistakes in _REPORTS.items() if _is_of_training(folder / page) for name in (mistakes, page)]
    if listed := read_list(folder / MODELS_FOLDER):  # what a plugin's task has stored beside the usual weights
        names += [f"{MODELS_FOLDER}/{name}" for name in (*listed["files"], MODEL_LIST)]
    names += [*find_names(folder, _IN_PLACE), *reversed(CONFIG_FILES)]
    return [name for name in dict.fromkeys(names) if (folder / name).is_file()]


def is_run(folder: Path) -> bool:
    """Also one that was submitted, and has not begun."""
    has_mark = (folder / SCHEMA_FILE).is_file() or any(folder.glob(f"{JOB_FOLDER}/*/{RECORD}"))
    return has_mark and (folder / CONFIG_FILES[0]).is_file()


def copy_stages(earlier: Path, folder: Path) -> None:
    """The search and the folds, for a run that goes on in another folder."""
    for name in find_names(earlier, _STAGES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(earlier / name, folder / name)


def _is_of_training(page: Path) -> bool:
    return page.is_file() and b'<meta name="generator" content="otx train">' in page.read_bytes()
