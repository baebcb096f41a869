"""The contract's part on `otx demo` and the deployment package."""

import os
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import otx
from otx.runtime.inputs import walk_files
from otx.testing.bench import Bench

_ABSENT = (
    "torch",
    "timm",
    "nncf",
    "onnx",
    "otx.algorithms.task",
    "otx.data",
    "otx.commands",
    "otx.experiments",
    "otx.training",
)
# In place of a fresh environment: this interpreter, unable to import what a package must do without.
ISOLATED = (
    sys.executable,
    "-c",
    f"import runpy, sys; sys.modules |= dict.fromkeys({_ABSENT}); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')",
)


def unpacked(archive: Path) -> Path:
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
    done = run_demo(unpacked(folder / "openvino.zip"), *words, python=python)
    assert done.returncode == 0, done.stderr
    for file in (expected / "predictions.json", *expected.glob("masks/*")):
        assert (folder / "out" / file.relative_to(expected)).read_bytes() == file.read_bytes(), file
    inputs = [file.stem for file in walk_files(bench.images)]
    assert [file.stem for file in walk_files(folder / "out" / "pictures")] == inputs
    shown = otx.demo(input=bench.images, load_weights=folder, prompts=prompts, output=folder / "demo", delay=-1)
    assert [file.stem for file in shown.files] == inputs
