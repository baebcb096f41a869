"""Every task's package, as its README says to run it. pip downloads the requirements, so this is `tox -e deploy`."""

import os
import subprocess
import sys

import numpy as np
import pytest

import otx
from otx.api.utils.image_files import read_image
from otx.exporting.formats import FORMATS
from otx.runtime.media.images import write_picture
from otx.testing.bench import Bench, check_package, unpack_package
from tests.test_contract import ON_A_TINY_NETWORK, quick_parameters

pytestmark = pytest.mark.skipif(not os.environ.get("OTX_FRESH_ENVIRONMENT"), reason="left to `tox -e deploy`")

TILES = {
    "tiling_parameters.enable_tiling": True,
    "tiling_parameters.enable_adaptive_params": False,
    "tiling_parameters.tile_size": 100,
}


@pytest.fixture(scope="module", params=FORMATS, ids=lambda each: each.name)
def export_format(request):
    return request.param


@pytest.fixture(scope="module")
def python(export_format, colour_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    code = unpack_package(otx.deploy(load_weights=colour_run, runtime=export_format.runtime, output=folder).weights)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python = folder / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", "requirements.txt"], cwd=code, check=True)
    installed = subprocess.check_output([python, "-I", "-m", "pip", "freeze"], text=True).lower()
    assert [each for each in FORMATS if f"{each.runtime}==" in installed] == [export_format]
    assert not any(name in installed for name in ("torch", "otx", "\nav==", "heif"))
    return [python]


@pytest.mark.parametrize("template", ON_A_TINY_NETWORK)
def test_each_task(template, export_format, python, tmp_path):
    bench = Bench(template, quick_parameters(template), tmp_path)
    export = bench.export("--export-type", export_format.name)
    check_package(bench, export, with_video(python, tmp_path) if template.startswith("action") else python)


def with_video(python, folder):
    """In a folder of its own, so that the other tasks run without it."""
    subprocess.run([*python, "-m", "pip", "install", "-q", "--target", folder / "video", "av"], check=True)
    return ["env", f"PYTHONPATH={folder / 'video'}", *python]


@pytest.mark.parametrize("template", ["detection-resnet18", "instance-resnet18", "segmentation-resnet18"])
def test_tiled_and_in_int8(template, export_format, python, tmp_path):
    bench = Bench(template, quick_parameters(template) | TILES, tmp_path)
    enlarge(bench.images)
    assert len(bench.pipeline.windows(bench.pipeline.input_reader().item_of(next(bench.images.iterdir())))) > 4
    check_package(bench, export := bench.export("--export-type", export_format.name), python)
    words = ("--load-weights", export, "--train-data-roots", bench.data, "--max-drop", 1)
    check_package(bench, bench.otx("optimize", "int8", *words), python)


def enlarge(folder):
    for file in folder.iterdir():
        write_picture(file, np.tile(read_image(file), (3, 3, 1)))
