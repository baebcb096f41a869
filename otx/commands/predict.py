"""`otx predict`: a model's answers for images without labels."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.data.records import WHOLE_IMAGE_KINDS, annotation_kind
from otx.experiments.labelling import (
    RANKING_FILE,
    LabelRanking,
    check_format,
    with_shapes,
    write_image,
    write_prelabels,
)
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, optional_path, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Feed, Model, check_threshold
from otx.runtime.output import Output
from otx.runtime.records import TABLE_FILE, AnswerTable
from otx.runtime.runner import PREDICTIONS_FILE, InputRunner
from otx.training.events import Listener, advancing, ignore

logger = logging.getLogger(__name__)


def predict(
    template: PathLike | None = None,
    *,
    input: PathLike | int,
    load_weights: PathLike | None = None,
    threshold: float | None = None,
    prompts: PathLike | None = None,
    csv: bool = False,
    rank: bool = False,
    top: int | None = None,
    annotation_format: str | None = None,
    frame_step: int = 1,
    max_frames: int | None = None,
    reconnect: float = RECONNECT_SECONDS,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> Path:
    """Run a model on an image, a folder, a video or a stream, and write predictions.json.

    Args:
        input: An image, a folder, a video, a camera's number, or an rtsp:// or http:// address.
        threshold: Keep what scores at least this; 0 keeps every candidate. Default: the model's own.
        prompts: A JSON file with boxes or points, for a visual prompting model.
        csv: Also write predictions.csv, with each image's label, or its count of each label.
        rank: List the images by how much labelling them would help.
        top: Rank them, and keep only this many in the list and in the labelling tool's files.
        annotation_format: Also write files for a labelling tool: coco, yolo, cvat or label_studio.
        max_frames: Stop after this many frames or images.

    Returns:
        The path of predictions.json.
    """
    check_threshold(threshold)
    if top is not None and top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    rank = rank or top is not None
    space, feed = Workspace.find(workspace), Feed(open_input(input, reconnect), frame_step, max_frames)
    if feed.stream and (rank or annotation_format):
        raise InputError("A stream's frames are not kept, so they cannot be labelled. Record a video, and give that.")
    if rank and not (load_weights or space or template):
        raise InputError("--rank needs a model. Give --load-weights, or pick images without one by `otx select`.")
    if feed.stream and csv:
        raise InputError("A stream's answers go to predictions.jsonl as they come. Leave out --csv.")
    folder = output_folder(output, space, "predict")
    prompts_file = optional_path(prompts)
    names = [PREDICTIONS_FILE] + [RANKING_FILE] * rank + [TABLE_FILE] * csv
    with Output(folder, "predict", force, names, [feed.path, prompts_file]) as results:
        model = create_task(open_model(load_weights, template, space, params, device)).inference_model()
        tool = _check_tool(annotation_format, model) if annotation_format else None
        if tool:
            results.check_folder(tool)
        runner = InputRunner(model, feed, prompts_file, threshold)
        _predict(runner, results, csv, rank, top, tool, progress)
    feed.raise_if_lost()
    return folder / PREDICTIONS_FILE


def _predict(
    runner: InputRunner, results: Output, csv: bool, rank: bool, top: int | None, tool: str | None, progress: Listener
) -> None:
    pipeline, labels, records = runner.pipeline, runner.labels, {}
    ranking = LabelRanking(pipeline.pseudo_labeller()) if rank else None
    table = AnswerTable(labels, _has_one_answer(runner.model)) if csv else None
    answers = runner.written(runner.candidates(advancing("Predicting", progress), rank), results)
    with runner.until_stopped(), closing(answers):
        for item, found in answers:
            if table:
                table.add(runner.record((item, found)))
            if ranking:
                ranking.add(item, found)
            if tool:
                records[item.name, item.frame] = with_shapes(runner.record((item, found)), labels)
    if table:
        table.write(results.path(TABLE_FILE), runner.tally.skipped)
    order = ranking.write(results.path(RANKING_FILE), top) if ranking else list(records)
    if ranking:
        logger.info("The images that are most worth labelling come first in %s.", results.folder / RANKING_FILE)
    if tool:
        chosen, path_of = {key: records[key] for key in order}, lambda name: results.path(f"{tool}/{name}")
        for item in runner.feed.items(pipeline):
            if record := chosen.get((item.name, item.frame)):
                write_image(item, record, tool, path_of)
        has_background = len(pipeline.reported_labels()) > len(pipeline.labels)
        task = runner.model.spec.template.task_type
        write_prelabels(tool, task, list(chosen.values()), labels[1:] if has_background else labels, path_of)


def _has_one_answer(model: Model) -> bool:
    task, groups = model.spec.template.task_type, model.spec.schema.get_groups()
    return task.is_anomaly or (annotation_kind(task) in WHOLE_IMAGE_KINDS and len(groups) == 1)


def _check_tool(name: str, model: Model) -> str:
    task = model.spec.template.task_type
    if task.is_anomaly or not model.labels:
        raise InputError("This model's answers are not annotations to correct. Leave out --annotation-format.")
    return check_format(name, task)
