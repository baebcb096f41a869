"""`otx convert`: a dataset in another format, with its images and subsets."""

import logging
import tempfile
from pathlib import Path

from otx.api.errors import InputError
from otx.api.templates import parse_task_type
from otx.api.utils.values import JsonObject
from otx.data.checks.accounting import may_be_data
from otx.data.conversion import convert_data
from otx.data.loading import check_data
from otx.data.writers.datasets import target_named
from otx.experiments.outputs import PathLike, Paths, output_folder
from otx.experiments.settings import absolute_paths
from otx.experiments.workspace import Workspace
from otx.runtime.inputs import walk_files
from otx.runtime.output import Output

logger = logging.getLogger(__name__)


def convert(
    data: Paths,
    *,
    format: str,
    task: str | None = None,
    skip_unlabeled_images: bool = False,
    output: PathLike | None = None,
    force: bool = False,
) -> JsonObject:
    """Write a dataset in another format, with its images and subsets.

    Args:
        data: A dataset's folder or archive; several with commas between them.
        format: Such as coco, yolo, voc or cvat.
        task: The use of the data whose annotations are written. Default: detected from the data.

    Returns:
        `output`, the `task`, `labels` and `subsets` that read back from it, and `losses`: what it cannot hold.
    """
    name, roots = target_named(format), [Path(root) for root in absolute_paths(data, Path(), "The data")]
    folder = output_folder(output, Workspace.find(None), "convert")
    if inside := next((root for root in roots if folder.resolve().is_relative_to(root.resolve())), None):
        raise InputError(f"{folder}: lies in the dataset {inside}, and would become part of it. Choose another output.")
    with Output(folder, "convert", force, inputs=roots) as results:
        # Files that are there would be read as part of the new dataset.
        results.check(*(file.relative_to(folder).as_posix() for file in walk_files(folder) if may_be_data(file)))
        labelled = check_data(roots, None if task is None else parse_task_type(str(task)), skip_unlabeled_images)
        labelled.raise_or_warn()
        with tempfile.TemporaryDirectory(prefix=".otx-", dir=folder) as scratch:
            (staging := Path(scratch).absolute() / "dataset").mkdir()
            written, losses = convert_data(labelled, name, staging)
            for file in sorted(path for path in staging.rglob("*") if path.is_file()):
                target = results.path(file.relative_to(staging).as_posix())
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
    for loss in losses:
        logger.warning("%s: %s", name, loss)
    report = written.report()
    return {"output": folder, **{key: report[key] for key in ("task", "labels", "subsets")}, "losses": losses}
