"""`otx drift`: whether new images are like those that a model learned. It needs no labels."""

import logging
from collections.abc import Mapping
from contextlib import closing

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, output_folder
from otx.experiments.workspace import Workspace
from otx.reports.drift import DRIFT_FILE, DriftTally
from otx.runtime.files import write_json
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Feed
from otx.runtime.output import Output
from otx.runtime.runner import InputRunner
from otx.training.events import Listener, advancing, ignore

logger = logging.getLogger(__name__)


def drift(
    template: PathLike | None = None,
    *,
    input: PathLike | int,
    load_weights: PathLike | None = None,
    frame_step: int = 1,
    max_frames: int | None = None,
    reconnect: float = RECONNECT_SECONDS,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> JsonObject:
    """Compare images with the model's training data. Write and return drift.json, with a page of the strangest."""
    space, feed = Workspace.find(workspace), Feed(open_input(input, reconnect), frame_step, max_frames)
    folder = output_folder(output, space, "drift")
    with Output(folder, "drift", force, [DRIFT_FILE], [feed.path]) as results:
        model = create_task(open_model(load_weights, template, space, params, device)).inference_model()
        if model.pipeline.familiar is None:
            raise InputError(
                "This model keeps no summary of its training images, as earlier models and those for clips or "
                "prompts do not. Train a new model on still images."
            )
        runner, tally = InputRunner(model, feed), DriftTally(model.pipeline)
        with runner.until_stopped(), closing(runner.candidates(advancing("Comparing", progress))) as answers:
            for answer in answers:
                tally.add(*answer)
        summary = tally.summarise() | {"skipped": sorted(runner.tally.skipped)}
        write_json(results.path(DRIFT_FILE), summary)
    logger.info("Wrote %s.", folder / DRIFT_FILE)
    tally.write_page(folder, summary)
    feed.raise_if_lost()
    return summary
