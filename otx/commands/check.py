"""`otx check`: every fault of a dataset, in one pass."""

import logging
from pathlib import Path

from otx.api.templates import parse_task_type
from otx.api.utils.values import JsonObject
from otx.data.candidates import find_candidates
from otx.data.checks.near_duplicates import report_near_duplicates
from otx.data.discovery import NoAnnotations, resolve_folders
from otx.data.loading import check_data
from otx.experiments.outputs import PathLike, Paths, output_folder
from otx.experiments.settings import absolute_paths
from otx.experiments.workspace import Workspace
from otx.reports.dataset import report_dataset
from otx.runtime.files import write_json
from otx.runtime.output import Output

logger = logging.getLogger(__name__)

CHECK_FILE = "check.json"


def check(
    data: Paths,
    *,
    task: str | None = None,
    skip_unlabeled_images: bool = False,
    output: PathLike | None = None,
    force: bool = False,
) -> JsonObject:
    """Report every fault of a dataset and its class counts, in check.json, and show it on a page.

    Args:
        data: A dataset's folder or archive; several with commas between them. Or one folder without labels.
        task: Such as classification or detection. Default: detected from the data.

    Returns:
        The content of check.json. Faults are listed there, and not raised.
    """
    space = Workspace.find(None)
    folder = output_folder(output, space, "check")
    results = Output(folder, "check", force, [CHECK_FILE])
    roots = absolute_paths(data, Path(), "The data")
    try:
        labelled = check_data(roots, None if task is None else parse_task_type(str(task)), skip_unlabeled_images)
        labelled.problems += report_near_duplicates(labelled.subsets)
    except NoAnnotations:
        if task is not None or len(roots) > 1:
            raise
        labelled = find_candidates(resolve_folders(roots), output=folder)
    report = labelled.report()
    with results:  # only now, as the folder may lie within the data
        write_json(results.path(CHECK_FILE), report)
    logger.info("Wrote %s.", folder / CHECK_FILE)
    report_dataset(folder, labelled)
    return report
