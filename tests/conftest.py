import os
from dataclasses import dataclass

import pytest

import otx
from otx.cli.main import main
from tests.support import quick

pytest.register_assert_rewrite("otx.testing")
os.environ.setdefault("OTX_NCCL_RULES", "1")  # ranks keep the rules of NCCL, on a CPU too
if not os.environ.get("OTX_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # many tests expect exact repeats, which a GPU gives only when asked


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Class folders that even a random backbone separates."""
    import numpy as np

    from otx.runtime.media.images import write_picture

    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for subset, count in {"train": 7, "val": 3, "test": 2}.items():
        for channel, name in enumerate(["red one", "grün", "青"]):
            for number in range(count):
                pixels = random.integers(0, 90, (40, 56, 3), np.uint8)
                pixels[..., channel] += 140
                write_picture(root / subset / name / f"{number}.png", pixels)
    return root


@pytest.fixture(scope="session")
def colour_run(colours, tmp_path_factory):
    return otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path_factory.mktemp("run"), params=quick())


@pytest.fixture(scope="session")
def colour_export(colour_run, tmp_path_factory):
    return otx.export(load_weights=colour_run, output=tmp_path_factory.mktemp("export"), dump_features=True)


@pytest.fixture(scope="session")
def bar_data(tmp_path_factory):
    from otx.testing.datasets import write_coco

    write_coco(root := tmp_path_factory.mktemp("bars"))
    return root


@pytest.fixture(scope="session")
def bar_run(bar_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("detector")
    return otx.train(
        "detection-resnet18", train_data_roots=bar_data, output=output, params=quick(num_iters=1, head_steps=80)
    )


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, *phrases):
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        assert self.err.count("otx: error:") == 1
        for phrase in phrases:
            assert str(phrase) in self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return run


def pytest_collection_modifyitems(items):
    """The longest test goes first, or else one worker would run it alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_quickstart.py")
