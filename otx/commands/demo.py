"""`otx demo`: a model's predictions, drawn on an image, a folder, a video or a stream."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, optional_path, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.drawing.visualizer import Shown, Visualizer, Window, frames_of
from otx.runtime.files import check_folder_writable
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Feed, check_threshold
from otx.runtime.output import Output
from otx.runtime.runner import InputRunner
from otx.training.events import Listener, advancing, ignore

logger = logging.getLogger(__name__)

_LARGEST_SIDE = 16384


def demo(
    template: PathLike | None = None,
    *,
    input: PathLike | int,
    load_weights: PathLike | None = None,
    threshold: float | None = None,
    prompts: PathLike | None = None,
    fit_to_size: Sequence[int] | None = None,
    loop: bool = False,
    delay: int = 3,
    display_perf: bool = False,
    frame_step: int = 1,
    max_frames: int | None = None,
    reconnect: float = RECONNECT_SECONDS,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
    progress: Listener = ignore,
) -> Shown:
    """Draw a model's predictions, in a window if there is a display, and else into files.

    Args:
        threshold: Draw what scores at least this. Default: the model's own.
        prompts: A JSON file with boxes or points, for a visual prompting model.
        fit_to_size: Scale the pictures to fit within this width and height.
        loop: Repeat the input until the window is closed.
        delay: The pause after a frame, in milliseconds. With 0 it waits for a key; below 0 there is no window.
        display_perf: Draw the frame rate on the pictures.
        output: Where to write, also when there is a window. Default: a dated folder under outputs/.

    Returns:
        The files that were written, and the frame rate.
    """
    check_threshold(threshold)
    if fit_to_size is not None and not (len(fit_to_size) == 2 and all(1 <= n <= _LARGEST_SIDE for n in fit_to_size)):
        raise InputError(f"--fit-to-size takes a width and a height from 1 to {_LARGEST_SIDE}, not {[*fit_to_size]}.")
    feed = Feed(open_input(input, reconnect), frame_step, max_frames)
    space = Workspace.find(workspace)
    folder = output_folder(output, space, "demo")
    if output is not None:
        check_folder_writable(folder)
    model = create_task(open_model(load_weights, template, space, params, device)).inference_model()
    # The limit counts drawn frames, of which an action model has several for each answer.
    runner = partial(InputRunner, model, replace(feed, max_frames=None), optional_path(prompts), threshold)

    def draw(own: InputRunner, visualizer: Visualizer) -> None:
        with closing(own.candidates(advancing("Drawing", progress))) as answers:
            visualizer.present(islice(frames_of(own, answers), max_frames), live=feed.stream is not None)

    first = runner()
    with ExitStack() as stack:
        window = Window.opened() if delay >= 0 else None
        if window:
            stack.callback(window.close)
        elif loop:
            logger.warning("There is no window to loop in, so the input is drawn once.")
        if feed.stream:
            logger.info("Press %s to stop.", "Esc" if window else "Ctrl-C")
        is_kept = output is not None or not window
        with Output(folder, "demo", force, inputs=[feed.path]) if is_kept else nullcontext() as kept:
            visualizer = Visualizer(model.pipeline, kept, "", threshold, fit_to_size, display_perf, window, delay)
            draw(first, visualizer)
        while window and loop and not feed.stream and not window.closed:
            visualizer.output = None  # the files are written once
            draw(runner(), visualizer)
        if window and not is_kept and delay and not feed.stream:
            window.wait(0)  # or a single image would only flash
    shown = visualizer.report()
    feed.raise_if_lost()
    return shown
