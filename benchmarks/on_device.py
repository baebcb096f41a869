"""End-to-end files beside `Model.predict`, the C++ program, and an hour of frames.

    python -m benchmarks.on_device OUT [trashnet chess facades dubai_aerial marble cpp hour]

The models have had one epoch. They are kept in OUT, and used again.
So this measures agreement and relative latency, not accuracy.
"""

import statistics
import subprocess
import threading
import time
import zipfile
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from openvino.utils import get_cmake_path

import otx as library
from benchmarks.harness import DATA, Targets, otx, run_parts
from otx.data.loading import load_test_data
from otx.exporting.end_to_end.checking import compile_whole
from otx.runtime.geometry import masks
from otx.runtime.items import Annotations, Arrays, Item, Prediction
from otx.runtime.model import Model
from tests.runtime.cameras import HttpCamera

FEW_STEPS = ["params", "--learning_parameters.head_steps", 150]
TRAINING = {
    "trashnet": ["classification-resnet18", "--epochs", 1],
    "chess": ["--task", "detection", "--epochs", 1],
    "facades": ["--task", "instance_segmentation", "--epochs", 1, *FEW_STEPS],
    "dubai_aerial": ["--input-size", 160, "--epochs", 1, *FEW_STEPS],
    "marble": [],
}
TIMED_IMAGES, TURNS = 8, 3
AN_HOUR = 3600 * 10  # frames, at 10 a second


def made(command: str, output: Path, *words: object) -> Path:
    if not any(output.glob("*.json")) and not (output / "openvino.zip").exists():
        otx(command, output, *words)
    return output


def exported(name: str, folder: Path, export_type: str = "openvino") -> Path:
    run = made("train", folder / "run", "--train-data-roots", DATA / name, *TRAINING[name])
    return made("export", folder / export_type, "--load-weights", run, "--end-to-end", "--export-type", export_type)


def quantized(name: str, folder: Path) -> Path:
    words = ("--load-weights", exported(name, folder), "--train-data-roots", DATA / name, "--max-drop", 0.05)
    return made("optimize", folder / "int8", *words, "params", "--pot_parameters.stat_subset_size", 50)


def as_prediction(answer: Arrays, model: Model) -> Prediction:
    """From the outputs of an end-to-end graph."""
    if "mask" in answer:
        return Prediction(index_map=answer["mask"], confidence_map=np.ones(answer["mask"].shape, np.float16))
    if "anomaly_map" in answer:
        scale = 2 * model.pipeline.image_threshold  # the metrics read distances, of which the largest is the image's
        distances = (answer["anomaly_map"] - 0.5) * scale + model.pipeline.pixel_threshold
        distances.flat[distances.argmax()] = answer["anomaly_score"][0] * scale
        return Prediction(saliency=distances[None])
    encoded = [masks.encode(mask) for mask in answer["masks"]] if "masks" in answer else None
    return with_passed_scores(
        Prediction(Annotations(answer["labels"], answer["scores"], answer.get("boxes"), masks=encoded)), model
    )


def with_passed_scores(found: Prediction, model: Model) -> Prediction:
    """An end-to-end file gives only what passes the thresholds, so both sides are scored on that alone."""
    if found.annotations.scores is None:
        return found
    probabilities = np.zeros(len(model.labels))
    probabilities[found.annotations.labels] = found.annotations.scores
    return replace(found, probabilities=probabilities)


def compare(title: str, export: Path, items: list[Item], targets: Targets) -> None:
    model = library.load(export)
    whole = compile_whole({name: (export / name).read_bytes() for name in model.file_names()}, type(model))
    pipeline, evaluator = model.pipeline, model.pipeline.evaluator()
    own, others = [], []
    for item, found in model.candidates(items):
        own.append(evaluator.condense(item, with_passed_scores(pipeline.apply_threshold(found), model)))
        others.append(evaluator.condense(item, as_prediction(whole.run({"image": pipeline.pixels(item)}), model)))
    (metric, expected), actual = next(iter(evaluator.score(items, own).items())), evaluator.score(items, others)
    targets.note(f"{title}: {metric} of Model.predict", expected)
    targets.at_most(f"{title}: difference of the end-to-end file", abs(actual[metric] - expected), 0.005)

    images = [pipeline.pixels(item) for item in items[:: max(1, len(items) // TIMED_IMAGES)]]
    sides = [model.predict, lambda image: whole.run({"image": image})]
    times = np.array([[[seconds(side, image) for side in sides] for image in images] for _ in range(TURNS)])
    best = times.min(axis=0)  # of each image and side, since other work on the machine only ever adds time
    targets.note(f"{title}: Model.predict, ms", 1000 * statistics.median(best[:, 0]))
    targets.at_most(f"{title}: latency of the file over that", statistics.median(best[:, 1] / best[:, 0]), 1.1)


def seconds(function: Callable[[Any], object], argument: Any) -> float:
    began = time.process_time()
    function(argument)
    return time.process_time() - began


def on_dataset(name: str) -> Callable[[Path, Targets], None]:
    def part(folder: Path, targets: Targets) -> None:
        exports = {"OpenVINO": exported(name, folder)}
        if name == "chess":
            exports |= {"ONNX": exported(name, folder, "onnx"), "INT8": quantized(name, folder)}
        spec = library.load(exports["OpenVINO"]).spec
        items = load_test_data([DATA / name], spec.template.task_type, spec.schema).subsets["test"]
        for kind, export in exports.items():
            compare(f"{name}, {kind}", export, items, targets)

    part.__name__ = name
    return part


def cpp(folder: Path, targets: Targets) -> None:
    """The program of an INT8 chess detector's package, against `otx predict` on the test images."""
    int8, images = quantized("chess", folder.with_name("chess")), DATA / "chess/images/test"
    zipfile.ZipFile(otx("deploy", folder, "--load-weights", int8).output / "openvino.zip").extractall(folder)
    subprocess.run(["cmake", "-B", "build", f"-DOpenVINO_DIR={get_cmake_path()}"], cwd=folder / "cpp", check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=folder / "cpp", check=True)
    items = otx("predict", folder / "answers", "--load-weights", int8, "--input", images).read("predictions.json")[
        "items"
    ]
    line = [(folder / "cpp/build/predict").absolute(), (folder / "model/model.xml").absolute()]
    printed = subprocess.check_output([*line, *(item["image"] for item in items)], cwd=images, text=True)
    rows = [row.split("\t") for row in printed.splitlines()]
    expected = [(item["image"], entry) for item in items for entry in item["annotations"]]
    targets.note("Boxes of otx predict", len(expected))
    targets.at_most("Boxes more or fewer in C++", abs(len(rows) - len(expected)), 0)
    pairs = list(zip(rows, expected, strict=False))
    targets.at_most("Other labels", sum(row[:2] != [name, entry["label"]] for row, (name, entry) in pairs), 0)
    boxes = np.array([entry["bbox"] for _, (_, entry) in pairs])
    boxes[:, 2:] += boxes[:, :2]
    targets.at_most(
        "Largest gap, in pixels", np.abs(np.array([row[3:] for row, _ in pairs], float) - boxes).max(), 0.02
    )


def hour(folder: Path, targets: Targets) -> None:
    """`otx predict` answers as many frames as an hour has, from a stream on loopback that is faster than a camera.

    The model is a tiny segmenter, so that this takes minutes, and so that each frame also writes a mask.
    """
    from otx.testing.datasets import write_mask_folders
    from tests.support import quick

    if not (folder / "export").exists():
        write_mask_folders(folder / "data")
        run = library.train(train_data_roots=folder / "data", output=folder / "run", params=quick(), force=True)
        library.export(load_weights=run, output=folder / "export")
    frames = np.random.default_rng(0).integers(0, 256, (8, 96, 128, 3), np.uint8)
    with HttpCamera(frames, rate=150) as camera:
        words = ("--load-weights", folder / "export", "--input", camera.url, "--max-frames", AN_HOUR)
        running = threading.Thread(target=otx, args=("predict", folder / "answers", *words))
        running.start()
        sizes = []
        while running.join(1) or running.is_alive():
            sizes += [child.memory_info().rss / 1e6 for child in islice(psutil.Process().children(), 1)]
    with (folder / "answers/predictions.jsonl").open() as lines:
        targets.at_least("Frames answered", sum(1 for _ in lines), AN_HOUR)
    tenth = len(sizes) // 10
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    targets.note("Memory in the second tenth, MB", early)
    targets.at_most("Growth by the last tenth, MB", late - early, 5)


if __name__ == "__main__":
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])  # on one core, CPU time is the latency
    run_parts(*map(on_dataset, TRAINING), cpp, hour)
