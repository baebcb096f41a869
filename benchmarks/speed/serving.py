"""Starting, and running exported models."""

import shutil
import statistics
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import otx
from benchmarks.harness import DATA, Targets
from benchmarks.speed.turns import DEVICE, HERE, OTX, cpu_seconds, in_turn, judge, script, timed
from otx.api.utils.image_files import read_image

CASES = {"classification": "trashnet", "detection": "bccd", "segmentation": "dubai_aerial"}
IMAGES = 500


def start_up(output: Path, targets: Targets) -> None:
    for word in ("--help", "find"):
        sides = (lambda word=word: timed(*OTX, word)[0]), lambda: timed(sys.executable, "-c", "import torch")[0]
        judge(targets, f"otx {word}, seconds", *in_turn(*sides, turns=5), most=0.1)


def prepared(output: Path, task: str) -> tuple[Path, Path]:
    """An export with a fitted head, and a folder of JPEGs. The parts share them."""
    home, data = output.parent / "models" / task, DATA / CASES[task]
    if not (home / "export/openvino.xml").is_file():
        words = ("--train-data-roots", data, *DEVICE, "-o", home / "run", "--force")
        words += ("params", "--learning_parameters.num_iters", 1, "--learning_parameters.head_steps", 100)
        timed(*OTX, "train", f"{task}-resnet18", *words)
        timed(*OTX, "export", "--load-weights", home / "run", "-o", home / "export", "--force")
    if not (home / "images").is_dir():
        (home / "images").mkdir()
        files = [file for file in sorted(data.rglob("*.jpg")) if "test" not in file.relative_to(data).parts]
        for number, file in enumerate(islice(cycle(files), IMAGES)):
            shutil.copy(file, home / "images" / f"{number}.jpg")
    return home / "export/openvino.xml", home / "images"


def folder(output: Path, targets: Targets) -> None:
    for task in CASES:
        model, images = prepared(output, task)
        line = (*OTX, "predict", "--load-weights", model, "--input", images, "-o", output / task, "--force")

        def ours(line: tuple[object, ...] = line) -> float:
            return IMAGES / timed(*line)[0]

        def queue(model: Path = model) -> float:
            return IMAGES / float(timed(sys.executable, script("openvino_queue"), model, IMAGES)[1])

        def model_api(model: Path = model, images: Path = images) -> float:
            return IMAGES / timed(sys.executable, script("model_api_folder"), model, images)[0]

        own, bare, wrapped = in_turn(ours, queue, model_api)
        judge(targets, f"{task}, images a second, beside the queue", own, bare, least=0.95)
        judge(targets, f"{task}, images a second, beside Model API", own, wrapped, least=1)


def folder_cpu(output: Path, targets: Targets) -> None:
    """As `folder`, in CPU time and without either side's start, so that a busy machine will do."""
    for task in CASES:
        model, images = prepared(output.resolve(), task)

        def rate(*line: object, inputs: tuple[object, object]) -> float:
            many, one = (cpu_seconds(HERE, *line, each) for each in inputs)
            return (IMAGES - 1) / (many - one)

        line = (*OTX, "predict", "--load-weights", model, "-o", output.resolve() / task, "--force", "--input")
        ours = partial(rate, *line, inputs=(images, images / "0.jpg"))
        queue = partial(rate, sys.executable, script("openvino_queue"), model, inputs=(IMAGES, 1))
        judge(targets, f"{task}, images a CPU second, beside the queue", *in_turn(ours, queue), least=0.95)


def one_image(output: Path, targets: Targets) -> None:
    import openvino

    def milliseconds(call: partial[object]) -> float:
        times = []
        for _ in range(30):
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    for task in CASES:
        path, images = prepared(output, task)
        network = openvino.Core().read_model(path)
        network.reshape([1, *list(network.input().partial_shape)[1:]])
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.compile_model(network, "CPU", options).create_infer_request()
        request.get_input_tensor().data[:] = np.zeros(1)
        calls = partial(otx.load(path).predict, read_image(images / "0.jpg")), partial(request.infer)
        figures = in_turn(*(partial(milliseconds, call) for call in calls), turns=5)
        judge(targets, f"{task}, ms", *figures, most=1.15)
