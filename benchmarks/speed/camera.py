"""Photos as cameras take them, beside an earlier release. Times are CPU times, so a busy machine will do."""

import compileall
import shutil
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import otx
from benchmarks.harness import DATA, Targets
from benchmarks.speed.options import OPTIONS
from benchmarks.speed.photos import SIZES, Enlarger
from benchmarks.speed.turns import DEVICE, HERE, OTX, cpu_seconds, in_turn, judge, script

TRAINING = ("train", "classification-convnext-atto", "--epochs", 1, *DEVICE, "--force", "--train-data-roots")
_EACH_CLASS = 12  # images, in each subset


def camera_photos(output: Path, targets: Targets) -> None:
    if OPTIONS.earlier is None:
        print("camera_photos is left out, since it needs --earlier.")
        return
    releases = {"now": HERE, "earlier": OPTIONS.earlier.resolve()}
    for suffix in SIZES:
        home = output.resolve() / suffix[1:]
        write_inputs(home, suffix)
        seconds = [run_main_job(code, home / "data", home / name) for name, code in releases.items()]
        for command in seconds[0]:
            judge(targets, f"{suffix}, {command}, seconds", [seconds[0][command]], [seconds[1][command]], most=1.1)
        for way in ("command", "python", "entities", "package"):
            sides = [(HERE, "now"), (HERE, "earlier"), (releases["earlier"], "earlier")][
                :: 2 if way == "package" else 1
            ]
            own, *stored, earlier = in_turn(*(partial(beyond_network, way, code, home / name) for code, name in sides))
            judge(targets, f"{suffix}, {way}, ms before and now", earlier, own, least=3)
            for figures in stored:
                targets.note(f"{suffix}, {way}, ms now with the earlier model", statistics.median(figures))


def write_inputs(home: Path, suffix: str) -> None:
    """A dataset, and its test photos in one folder, both as they are and at the network's size."""
    if (home / "small").is_dir():
        return
    Enlarger(suffix).write_classes(DATA / "beans", home / "data", _EACH_CLASS)
    for name in ("large", "small"):
        (home / name).mkdir()
    for number, file in enumerate(sorted(home.glob("data/test/*/*"))):
        shutil.copy(file, home / f"large/{number}{suffix}")
        cv2.imwrite(str(home / f"small/{number}{suffix}"), cv2.resize(np.asarray(cv2.imread(str(file))), (256, 192)))


def run_main_job(code: Path, data: Path, home: Path) -> dict[str, float]:
    def run(command: str, *words: object) -> float:
        return cpu_seconds(code, *OTX, command, *words, "-o", home / command, "--force")

    seconds = {"check": run("check", data), "train": run(*TRAINING, data)}
    run("export", "--load-weights", home / "train")
    export = ("--load-weights", home / "export")
    seconds["eval"] = run("eval", *export, "--test-data-roots", data)
    seconds["optimize"] = run("optimize", *export, "--train-data-roots", data, "--max-drop", 1)
    run("deploy", *export)
    shutil.unpack_archive(home / "deploy/openvino.zip", home / "package")
    compileall.compile_dir(home / "package", quiet=1)  # or its first timed run would do that
    return seconds


def beyond_network(way: str, code: Path, model: Path) -> float:
    """The milliseconds that a photo takes more than an image of the network's size."""

    def run(folder: Path) -> float:
        words = ("--input", folder, "--output", model / "answers", "--force")
        shutil.rmtree(model / "answers", ignore_errors=True)
        if way == "command":
            return cpu_seconds(code, *OTX, "predict", "--load-weights", model / "export", *words)
        if way == "package":
            return cpu_seconds(model / "package/python", sys.executable, "demo.py", "--no-pictures", *words)
        return cpu_seconds(code, sys.executable, script("otx_folder"), way, model / "export", folder)

    large, small = model.with_name("large"), model.with_name("small")
    return 1000 * (run(large) - run(small)) / len(list(large.iterdir()))


def antialiasing(output: Path, targets: Targets) -> None:
    """Test accuracy on 12-megapixel photos, with and without averaging, of models that learned large and small ones."""
    photos = output.resolve() / "photos"
    if not photos.is_dir():
        Enlarger(".jpg").write_classes(DATA / "beans", photos, sys.maxsize)
    files = sorted(photos.glob("test/*/*"))
    for name, data in {"large": photos, "small": DATA / "beans"}.items():
        cpu_seconds(HERE, *OTX, *TRAINING, data, "-o", photos.with_name(name))
        model, accuracy = otx.load(photos.with_name(name)), {}
        for antialias in (False, True):
            model.spec = replace(model.spec, pipeline=replace(model.pipeline, antialias=antialias))
            found = [result["annotations"][0]["label"] for result in model.predict(files)]
            accuracy[antialias] = float(np.mean(np.array(found) == [file.parent.name for file in files]))
        targets.note(f"Trained on {name} photos, without averaging", accuracy[False])
        targets.at_least(f"Trained on {name} photos", accuracy[True], accuracy[False])
