"""One template with its data, parameters and trained model: what the contract's tests share."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import otx
from otx.api.configuration.helper import create
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.parameters import assign
from otx.api.templates import find_template
from otx.cli.main import main
from otx.data import load_dataset
from otx.runtime.files import write_json
from otx.runtime.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files
from otx.runtime.pipeline import Pipeline
from otx.testing.datasets import WRITERS

_ABSENT = ("torch", "timm", "nncf", "onnx")
_ABSENT_PARTS = ("otx.algorithms.task", "otx.data", "otx.commands", "otx.experiments", "otx.training")
# In place of a fresh environment: this interpreter, unable to import what a package must do without.
ISOLATED = (
    sys.executable,
    "-c",
    f"import runpy, sys; sys.modules |= dict.fromkeys({_ABSENT + _ABSENT_PARTS}); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')",
)


class Bench:
    def __init__(self, template: str, params: Mapping[str, Any], folder: Path, data: Path | None = None) -> None:
        self.template = find_template(template)
        self.params = {"learning_parameters.num_iters": 3} | dict(params)
        self.folder = folder
        self.data = data or folder / "data"
        if data is None:
            WRITERS[self.template.task_type](self.data)

    def otx(self, command: str, name: str, *words: object, params: Mapping[str, object] | None = None) -> Path:
        """Run a command once, and return its output folder."""
        output = self.folder / name
        if not output.exists():
            tail = [word for key, value in (params or {}).items() for word in (f"--{key}", str(value))]
            line = [command, *map(str, words), "--output", str(output), "--debug", *(["params", *tail] if tail else [])]
            status = main(line)
            if status:
                shutil.rmtree(output, ignore_errors=True)
            assert status == 0, f"otx {' '.join(line)} exited with {status}"
        return output

    def train(self, name: str, *words: object, **params: object) -> Path:
        line = (self.template.model_template_path, "--train-data-roots", self.data, "--deterministic", *words)
        return self.otx("train", name, *line, params=self.params | params)

    def export(self, *words: str, params: Mapping[str, object] | None = None) -> Path:
        name = _folder_name("export", *words, params=params)
        return self.otx("export", name, "--load-weights", self.run, *words, params=params)

    def score(self, model: Path) -> dict[str, float]:
        output = self.otx("eval", f"eval_{model.name}", "--load-weights", model, "--test-data-roots", self.data)
        return read_json(output / "performance.json")

    def predict(self, model: Path, params: Mapping[str, object] | None = None) -> Path:
        words = ["--load-weights", model, "-i", self.images, "--threshold", 0]
        if self.pipeline.needs_prompts:
            prompts = [{"bbox": [8, 12, 36, 40]}, {"points": [[70, 30], [66, 34]], "background_points": [[2, 2]]}]
            items = [{"image": file.name, "annotations": prompts} for file in self.images.iterdir()]
            write_json(self.folder / "prompts.json", {"items": items})
            words += ["--prompts", self.folder / "prompts.json"]
        return self.otx("predict", _folder_name("predict", model.name, params=params), *words, params=params)

    @cached_property
    def pipeline(self) -> Pipeline:
        return otx.load(self.run, self.template).pipeline

    @property
    def run(self) -> Path:
        return self.train("run")

    @cached_property
    def images(self) -> Path:
        """A folder with the first few test images or videos, and no masks."""
        folder = self.folder / "images"
        folder.mkdir()
        files = [file for file in walk_files(self.data) if file.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]
        names = {file: file.relative_to(self.data).as_posix() for file in files}
        for number, file in enumerate([f for f in files if "test" in names[f] and "mask" not in names[f]][:3]):
            shutil.copy(file, folder / f"{number}{file.suffix}")
        return folder

    def environment(self, model: ModelEntity | None = None) -> tuple[TaskEnvironment, DatasetEntity]:
        """What a host would build, and the dataset."""
        dataset, schema = load_dataset(self.data, None, self.data, self.template.task_type)
        hyper_parameters = create(self.template.hyper_parameters.data)
        assign(hyper_parameters, self.params)
        return TaskEnvironment(self.template, model, hyper_parameters, schema), dataset


def unpack_package(archive: Path) -> Path:
    """The package's python folder."""
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(archive.with_suffix(""))
    return archive.with_suffix("") / "python"


def run_demo(folder: Path, *words: object, python: Sequence[object] = ISOLATED) -> "subprocess.CompletedProcess[str]":
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OTX_"))}
    line = [*map(str, python), "demo.py", *map(str, words)]
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def check_package(bench: Bench, export: Path, python: Sequence[object] = ISOLATED) -> None:
    """The package writes the very bytes that `otx predict` does, and a picture or video for each input."""
    expected, folder = bench.predict(export), bench.otx("deploy", f"deploy_{export.name}", "--load-weights", export)
    prompts = bench.folder / "prompts.json" if bench.pipeline.needs_prompts else None
    words: list[object] = ["--input", bench.images, "--output", folder / "out", "--threshold", 0]
    words += ["--prompts", prompts] if prompts else []
    done = run_demo(unpack_package(next(folder.glob("*.zip"))), *words, python=python)
    assert done.returncode == 0, done.stderr
    for file in (expected / "predictions.json", *expected.glob("masks/*")):
        assert (folder / "out" / file.relative_to(expected)).read_bytes() == file.read_bytes(), file
    inputs = [file.stem for file in walk_files(bench.images)]
    assert [file.stem for file in walk_files(folder / "out" / "pictures")] == inputs
    shown = otx.demo(input=bench.images, load_weights=folder, prompts=prompts, output=folder / "demo", delay=-1)
    assert [file.stem for file in shown.files] == inputs


def _folder_name(*words: str, params: Mapping[str, object] | None) -> str:
    """A command runs once for each name, so the name holds the parameters' values too."""
    return "_".join([*words, *(f"{key}={value}" for key, value in (params or {}).items())])


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
