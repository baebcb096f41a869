"""`otx predict`: a model's answers for images without labels."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.data.records import WHOLE_IMAGE_KINDS, annotation_kind
from otx.experiments.labelling import RANKING_FILE, LabelRanking, Writer, with_shapes, write_image, writer_for
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, optional_path, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.feed import Feed
from otx.runtime.files import write_bytes
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Model, check_threshold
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
        annotation_format: Also write files for a labelling tool: coco, yolo or cvat.
        max_frames: Stop after this many frames or images.

    Returns:
        The path of predictions.json.
    """
    check_threshold(threshold)
    space, feed = Workspace.find(workspace), Feed(open_input(input, reconnect), frame_step, max_frames)
    if feed.stream and (rank or annotation_format):
        raise InputError("A stream's frames are not kept, so they cannot be labelled. Record a video, and give that.")
    if feed.stream and csv:
        raise InputError("A stream's answers go to predictions.jsonl as they come. Leave out --csv.")
    folder = output_folder(output, space, "predict")
    prompts_file = optional_path(prompts)
    names = [PREDICTIONS_FILE] + [RANKING_FILE] * rank + [TABLE_FILE] * csv
    with Output(folder, "predict", force, names, [feed.path, prompts_file]) as results:
        model = create_task(open_model(load_weights, template, space, params, device)).inference_model()
        writer = _annotation_writer(annotation_format, model) if annotation_format else None
        if annotation_format:
            results.check_folder(annotation_format.lower())
        runner = InputRunner(model, feed, prompts_file, threshold)
        _predict(runner, results, csv, rank, annotation_format, writer, progress)
    feed.raise_if_lost()
    return folder / PREDICTIONS_FILE


def _predict(
    runner: InputRunner,
    results: Output,
    csv: bool,
    rank: bool,
    annotation_format: str | None,
    writer: Writer | None,
    progress: Listener,
) -> None:
    pipeline, labels, records = runner.pipeline, runner.labels, []
    ranking = LabelRanking(pipeline.pseudo_labeller()) if rank else None
    table = AnswerTable(labels, _has_one_answer(runner.model)) if csv else None
    answers = runner.written(runner.candidates(advancing("Predicting", progress), rank), results)
    with runner.until_stopped(), closing(answers):
        for answer in answers:
            if table:
                table.add(runner.record(answer))
            if ranking:
                ranking.add(*answer)
            if annotation_format:
                records.append(with_shapes(runner.record(answer), labels))
                write_image(answer[0], records[-1], annotation_format, results.path)
    if table:
        table.write(results.path(TABLE_FILE), runner.tally.skipped)
    if ranking:
        ranking.write(results.path(RANKING_FILE))
        logger.info("The images that are most worth labelling come first in %s.", results.folder / RANKING_FILE)
    if writer and annotation_format:
        shown = labels[
            len(pipeline.reported_labels()) - len(pipeline.labels) :
        ]  # without a semantic model's background
        for name, content in writer(records, shown).items():
            write_bytes(results.path(f"{annotation_format.lower()}/{name}"), content)


def _has_one_answer(model: Model) -> bool:
    task, groups = model.spec.template.task_type, model.spec.schema.get_groups()
    return task.is_anomaly or (annotation_kind(task) in WHOLE_IMAGE_KINDS and len(groups) == 1)


def _annotation_writer(name: str, model: Model) -> Writer:
    task = model.spec.template.task_type
    if task.is_anomaly or not model.labels:
        raise InputError("This model's answers are not annotations to correct. Leave out --annotation-format.")
    return writer_for(name, task)
