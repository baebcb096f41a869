"""`otx build`: a new workspace."""

import logging
from collections.abc import Mapping
from pathlib import Path

from otx.api.errors import InputError
from otx.api.parameters import flatten
from otx.api.templates import default_template, find_template, parse_task_type
from otx.data.loading import detect_task
from otx.experiments.outputs import PathLike, Paths
from otx.experiments.run.config import Layer, TrainConfig
from otx.experiments.workspace import Workspace, data_paths, default_folder

logger = logging.getLogger(__name__)


def build(
    template: PathLike | None = None,
    *,
    task: str | None = None,
    train_type: str | None = None,
    workspace: PathLike | None = None,
    train_data_roots: Paths | None = None,
    val_data_roots: Paths | None = None,
    test_data_roots: Paths | None = None,
    train_ann_files: Paths | None = None,
    val_ann_files: Paths | None = None,
    test_ann_files: Paths | None = None,
    unlabeled_data_roots: Paths | None = None,
    unlabeled_file_list: PathLike | None = None,
    model: str | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    params: Mapping[str, object] | None = None,
    force: bool = False,
) -> Path:
    """Make a workspace, in which the other commands need no flags, and return its folder.

    Args:
        template: A template's id, name or path. Default: chosen from the task and the device.
        train_type: Incremental (the default), Semisupervised, Selfsupervised or, for SAM, Zeroshot.
        workspace: The folder to make. Default: ./otx-workspace-<TASK>.
        unlabeled_data_roots: Unlabelled images, to learn from as well.
        unlabeled_file_list: Use only the unlabelled images that this file lists.
        model: The name that OTX 1.6 has for the template.
        backbone: A backbone that `otx find --backbone` lists.
        seed: Determines every random choice of training.
        deterministic: Use only GPU kernels that repeat exactly.
        params: The template's parameters, by dotted name.
        force: Replace a workspace's settings, unless you have edited them.
    """
    if template and model:
        raise InputError("--model is another name for the template. Leave out one of them.")
    given = {"train_data_roots": train_data_roots, "val_data_roots": val_data_roots, "test_data_roots": test_data_roots}
    files = {"train_ann_files": train_ann_files, "val_ann_files": val_ann_files, "test_ann_files": test_ann_files}
    unlabeled = {"unlabeled_data_roots": unlabeled_data_roots, "unlabeled_file_list": unlabeled_file_list}
    data = data_paths(given | files | unlabeled, None, None)
    for name, paths in data.items():
        if missing := [path for path in paths if not Path(path).exists()]:
            raise InputError(f"{missing[0]}: does not exist. Correct --{name.replace('_', '-')}.")
    roots = data.get("train_data_roots")
    wanted = parse_task_type(str(task)) if task else detect_task(roots) if roots and not template else None
    if reference := template or model:
        chosen = find_template(reference, wanted)
    elif wanted is not None:
        from otx.training.devices import Devices

        chosen = default_template(wanted, Devices.chosen().kind)
        logger.info("Using the template %s, the default for %s here.", chosen.model_template_id, wanted)
    else:
        raise InputError("Say what the workspace is for: give a template, --task or --train-data-roots.")
    flags = {"algo_backend.train_type": train_type, "model.backbone": backbone}
    stated = {key: value for key, value in flags.items() if value}
    for name in stated.keys() & flatten(params or {}).keys():
        raise InputError(f"{name} is given both by its flag and after params. Leave out one of them.")
    config = TrainConfig(layers=[Layer("the flags", stated), Layer("params", params or {})])

    folder = Path(workspace).expanduser() if workspace else default_folder(chosen)
    run = {key: value for key, value in {"seed": seed, "deterministic": deterministic}.items() if value is not None}
    return Workspace.create(folder, chosen, config, data, run, force).folder
