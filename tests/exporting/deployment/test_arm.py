"""Both packages on an emulated Raspberry Pi 4. That downloads a Python and its wheels, so this is `tox -e arm`."""

import os
import subprocess
from pathlib import Path

import pytest

import otx
from otx.exporting.formats import FORMATS
from otx.testing.bench import Bench, run_demo, unpack_package
from otx.testing.predictions import assert_same_answers, without_nms
from tests.support import quick

pytestmark = pytest.mark.skipif(not os.environ.get("OTX_ARM_PYTHON"), reason="left to `tox -e arm`")

CORE = (
    "processor\t: {}\nFeatures\t: fp asimd crc32\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd08\n\n"
)
INSTALL = ("uv", "pip", "install", "-q", "--python-platform", "aarch64-manylinux_2_36", "--python-version", "3.11")


@pytest.fixture(scope="module", params=FORMATS, ids=lambda each: each.name)
def export_format(request):
    return request.param


@pytest.fixture(scope="module")
def compare_on_arm(export_format, tmp_path_factory):
    libraries, root = tmp_path_factory.mktemp("libraries"), tmp_path_factory.mktemp("root")
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (root / "proc").mkdir()  # ONNX Runtime crashes on the description of an x86 CPU
    (root / "proc/cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))
    program = Path(os.environ["OTX_ARM_PYTHON"])
    variables = f"PYTHONPATH={libraries},LD_LIBRARY_PATH={program.parents[1] / 'lib'}"
    python = ("qemu-aarch64", "-cpu", "cortex-a72", "-L", root, "-E", variables, program)

    def compare(model, images, folder, tolerance, params=None, limit=None):
        archive = otx.deploy(load_weights=model, runtime=export_format.runtime, output=folder, params=params).weights
        code = unpack_package(archive)
        subprocess.run([*INSTALL, "--no-build", "--target", libraries, "-r", code / "requirements.txt"], check=True)
        done = run_demo(code, "--input", images, "--output", folder / "arm", "--threshold", 0, python=python)
        assert done.returncode == 0, done.stderr
        otx.predict(input=images, load_weights=archive, threshold=0, output=folder / "here")
        assert_same_answers(folder / "here", folder / "arm", tolerance, limit)

    return compare


def test_an_int8_classifier(export_format, compare_on_arm, colour_run, colours, tmp_path):
    export = otx.export(load_weights=colour_run, export_type=export_format.name, output=tmp_path / "export")
    int8 = otx.optimize(load_weights=export, train_data_roots=colours, output=tmp_path / "int8")
    assert int8.metrics["precision"] == "INT8"
    compare_on_arm(int8, colours / "test", tmp_path / "package", 0.02)


def test_a_detector(compare_on_arm, tmp_path):
    bench = Bench("detection-resnet18", quick(), tmp_path)
    compare_on_arm(bench.run, bench.images, tmp_path / "package", 2e-3, *without_nms(bench.pipeline))
