"""Run this package's model on images, a video or a stream: write predictions.json and annotated pictures."""

import argparse
import logging
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from otx.api.errors import InputError, OTXError
from otx.api.utils.secrets import redacted
from otx.runtime.drawing.visualizer import Visualizer, frames_of
from otx.runtime.engines import MODEL_FOLDER, load_unpacked
from otx.runtime.latency import load_timing_items, measure_latency
from otx.runtime.machine import tune_process
from otx.runtime.media.streams import RECONNECT_SECONDS, open_input
from otx.runtime.model import Feed, Model
from otx.runtime.output import Output
from otx.runtime.runner import PREDICTIONS_FILE, InputRunner

HERE = Path(__file__).resolve().parent


def load(folder: str | Path = HERE.parent / MODEL_FOLDER, device: str = "CPU") -> Model:
    """The model, on a device. It has the methods `predict` and `stream`."""
    model = load_unpacked(Path(folder), HERE / "template.yaml")
    model.use_device(device)
    return model


def run(options: argparse.Namespace) -> None:
    if options.benchmark:
        model = load(options.models, options.device)
        items = load_timing_items(model.pipeline, options.input)
        sys.stdout.write(f"Median latency: {measure_latency(model.pipeline, model.graphs(), items, 3):.1f} ms\n")
        return
    if options.input is None:
        raise InputError("Give --input, or --benchmark.")
    feed = Feed(open_input(options.input, options.reconnect), options.frame_step, options.max_frames)
    with Output(options.output, "predict", options.force, [PREDICTIONS_FILE], [feed.path, options.prompts]) as output:
        model = load(options.models, options.device)
        runner = InputRunner(model, feed, options.prompts, options.threshold)
        with runner.until_stopped(), closing(runner.written(runner.candidates(), output)) as answers:
            if options.no_pictures:
                deque(answers, maxlen=0)
            else:
                visualizer = Visualizer(model.pipeline, output, "pictures", runner.threshold)
                visualizer.present(frames_of(runner, answers), live=feed.stream is not None)
                visualizer.report()
    feed.raise_if_lost()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("-i", "--input", help="An image, a folder, a video, a camera's number or a stream's address.")
    add("-o", "--output", type=_path, default=Path("output"), help="Where to write. Default: output.")
    add("--threshold", type=float, help="Keep what scores at least this; 0 keeps every candidate.")
    add("--prompts", type=_path, help="JSON with boxes or points, for a visual prompting model.")
    add("--frame-step", type=int, default=1, help="Use one frame in this many.")
    add("--max-frames", type=int, help="Stop after this many frames or images.")
    add("--reconnect", type=float, default=RECONNECT_SECONDS, help="Seconds to try again after losing a stream.")
    add("--no-pictures", action="store_true", help="Write only predictions.json, with any masks.")
    add("--force", action="store_true", help="Replace results that exist already.")
    add("--benchmark", action="store_true", help="Only time the model, on --input or on generated images.")
    add_model_flags(parser)
    return run_program(parser, run)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--models", type=_path, default=HERE.parent / MODEL_FOLDER, help="Default: this package's model folder.")
    add("-d", "--device", default="CPU", help="The runtime's name for one, such as GPU or CUDA. Default: CPU.")


def run_program(parser: argparse.ArgumentParser, work: Callable[[argparse.Namespace], None]) -> int:
    """Return the exit status."""
    options, unknown = parser.parse_known_args()
    if unknown:  # which may be an address with its password
        parser.error(redacted(f"unrecognized arguments: {' '.join(unknown)}"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a service manager stops a stream as Ctrl-C does
    tune_process()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("otx").setLevel(logging.INFO)
    try:
        work(options)
    except (OTXError, OSError) as error:
        sys.stderr.write(f"{parser.prog}: error: {error}\n")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


if __name__ == "__main__":
    sys.exit(main())
