"""`otx train`: from flags and files to a run's folder."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from otx.experiments.models import model_file
from otx.experiments.outputs import OUTPUTS, PathLike, Paths, Run, check_writable, output_folder
from otx.experiments.resuming import EarlierRun
from otx.experiments.run_folder import RUN_FILES, clear_run, exclusive, run_in
from otx.experiments.train_config import DATA_FIELDS, TrainConfig
from otx.experiments.train_plan import TrainPlan
from otx.experiments.workspace import FILES, Workspace, data_paths, folder_for_run, is_workspace
from otx.training.events import Listener, ignore


def train(
    template: PathLike | None = None,
    *,
    train_data_roots: Paths | None = None,
    val_data_roots: Paths | None = None,
    train_ann_files: Paths | None = None,
    val_ann_files: Paths | None = None,
    unlabeled_data_roots: Paths | None = None,
    unlabeled_file_list: PathLike | None = None,
    data: PathLike | None = None,
    task: str | None = None,
    train_type: str | None = None,
    check_labels: bool | None = None,
    load_weights: PathLike | None = None,
    resume_from: PathLike | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    seed: int | None = None,
    deterministic: bool | None = None,
    time_budget: str | float | None = None,
    gpus: str | Sequence[int] | None = None,
    processes: int | None = None,
    mem_cache_size: str | int | None = None,
    config: Paths = (),
    params: Mapping[str, Any] | None = None,
    progress: Listener = ignore,
    started: float | None = None,
) -> Run:
    """Train a model. The time budget counts from `started`, a `time.time()`, or else from this call."""
    started = started or time.time()
    is_new_workspace = workspace is not None and not is_workspace(Path(workspace).expanduser())
    space = None if is_new_workspace else Workspace.find(workspace)
    earlier = None if resume_from is None else EarlierRun.at(resume_from)
    given = train_data_roots, val_data_roots, train_ann_files, val_ann_files, unlabeled_data_roots, unlabeled_file_list
    roots = dict(zip(DATA_FIELDS, given, strict=True))
    shorthands: dict[str, dict[str, Any]] = {
        "--train-type": {"algo_backend.train_type": train_type},
        "--check-labels": {"algo_backend.enable_noisy_label_detection": check_labels},
        "--time-budget": {"learning_parameters.time_budget": time_budget},
        "--mem-cache-size": {"algo_backend.mem_cache_size": mem_cache_size},
    }
    stated = TrainConfig(
        template=None if template is None else str(template),
        task=None if task is None else str(task),
        **{name: paths for name, paths in data_paths(roots, data, None).items() if name in DATA_FIELDS},
        load_weights=None if load_weights is None else str(model_file(load_weights).resolve()),
        seed=seed,
        deterministic=deterministic,
        gpus=gpus
        if gpus is None or isinstance(gpus, str)
        else ",".join(map(str, [gpus] if isinstance(gpus, int) else gpus)),
        processes=processes,
        layers=[
            *((flag, values) for flag, values in shorthands.items() if None not in values.values()),
            ("params", params or {}),
        ],
    )
    for path in reversed([config] if isinstance(config, str | os.PathLike) else config):
        stated = stated.over(TrainConfig.read(Path(path).expanduser()))
    plan = TrainPlan(stated, earlier, space)
    if output is None and earlier and earlier.folder:
        output = earlier.folder
        if space is None and output.parent.name == OUTPUTS and is_workspace(output.parent.parent):
            space = Workspace(output.parent.parent)
    if space is None and (workspace or output is None):
        space = Workspace(Path(workspace).expanduser() if workspace else folder_for_run(plan.template, plan.data_paths))
    if space and not is_workspace(space.folder):
        check_writable(space.folder, FILES, force)
    folder = output_folder(output, space.folder if space else None, "train")
    in_place = bool(earlier and earlier.folder == folder.resolve())
    check_writable(folder, RUN_FILES, force or in_place, f" To go on with that run, use --resume-from {folder}.")
    job, labelled = plan.job(folder, started)
    if space and not is_workspace(space.folder):
        Workspace.create(space.folder, plan.template, plan.settings, plan.data_paths)
    with exclusive(folder):
        if not in_place:
            clear_run(folder)
        run = run_in(job, plan, labelled, folder, progress)
    if space is not None:
        space.mark_latest(folder)
    return run
