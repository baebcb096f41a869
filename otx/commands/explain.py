"""`otx explain`: saliency maps as image files."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import cv2

from otx.algorithms.task_adapter import create_task
from otx.api.entities.explain_parameters import ExplainParameters
from otx.api.errors import InputError
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.drawing.saliency import CLASS_WISE, coloured, parse_method
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture
from otx.runtime.media.streams import file_input
from otx.runtime.output import Output
from otx.runtime.runner import PictureNames, Tally
from otx.training.events import Listener, advancing, ignore

logger = logging.getLogger(__name__)


def explain(
    template: PathLike | None = None,
    *,
    input: PathLike,
    load_weights: PathLike | None = None,
    explain_algorithm: str = CLASS_WISE,
    process_saliency_maps: bool = False,
    explain_all_classes: bool = False,
    overlay_weight: float | None = None,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> list[Path]:
    """Write a saliency map for each image and predicted class, and return the files.

    Args:
        input: An image, a folder or a video.
        explain_algorithm: ClassWiseSaliencyMap, ActivationMap or EigenCAM.
        process_saliency_maps: Write coloured maps and overlays as PNG.
        explain_all_classes: Also explain the classes that were not predicted.
        overlay_weight: The map's share of an overlay. Default: 0.5.
    """
    method = parse_method(explain_algorithm)
    if overlay_weight is not None and not process_saliency_maps:
        raise InputError("--overlay-weight has no effect without --process-saliency-maps. Add that, or leave it out.")
    if explain_all_classes and method != CLASS_WISE:
        raise InputError(f"{method} gives one map for all classes. Leave out --explain-all-classes.")
    overlay_weight = 0.5 if overlay_weight is None else overlay_weight
    if not 0 <= overlay_weight <= 1:
        raise InputError(f"--overlay-weight must be from 0 to 1, not {overlay_weight}.")
    space, source = Workspace.find(workspace), file_input(input)
    folder = output_folder(output, space, "explain", "saliency_dump")
    results = Output(folder, "explain", force, inputs=[source])
    if not force:  # the earlier maps would pass for this model's
        results.check(*results.manifest.hashes)
    task = create_task(open_model(load_weights, template, space, params, device))
    pipeline, names, written = task.inference_model().pipeline, PictureNames(), []
    tally = Tally(source, pipeline.input_reader().count(source), advancing("Explaining", progress))
    options = ExplainParameters(explainer=method, explain_predicted_classes=not explain_all_classes)
    answers = task.saliency_maps(pipeline.input_reader().items(source), options, tally.skip)

    with results, closing(answers):
        for item, maps in tally.through(answers):
            pixels = pipeline.pixels(item) if process_saliency_maps else None
            for label, saliency in maps:
                for (kind, suffix), picture in _draw(saliency, pixels, overlay_weight).items():
                    name = names.new(item, label or method, kind, suffix=suffix)
                    write_picture(results.path(name), picture)
                    written.append(folder / name)
    if written:
        logger.info("Wrote %d pictures to %s.", len(written), folder)
    else:
        logger.warning("The model predicted nothing, so no map was written. Add --explain-all-classes.")
    return written


def _draw(saliency: Array, pixels: Array | None, overlay_weight: float) -> dict[tuple[str, str], Array]:
    """By the end of their names: the map as it is, or coloured and laid over the image's pixels."""
    if pixels is None:
        return {("saliency_map", ".tiff"): saliency}
    heat = coloured(saliency, *pixels.shape[:2])
    overlay = cv2.addWeighted(heat, overlay_weight, pixels, 1 - overlay_weight, 0)
    return {("saliency_map", ".png"): heat, ("overlay_img", ".png"): overlay}
