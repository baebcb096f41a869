import numpy as np
import pytest

from otx.runtime.media.images import write_picture
from tests.support import as_words, quick

CLASSES = {"red": (140, 0, 0), "green": (0, 140, 0), "blue": (0, 0, 140), "yellow": (140, 140, 0)}


@pytest.fixture
def draw(tmp_path):
    """Add images of some classes to a folder without subsets."""
    random = np.random.default_rng(0)

    def add(folder="photos", **counts):
        for name, count in counts.items():
            place = tmp_path / folder / name
            for number in range(first := len(list(place.glob("*"))), first + count):
                write_picture(
                    place / f"{number}.png", random.integers(0, 90, (40, 56, 3), np.uint8) + np.uint8(CLASSES[name])
                )
        return tmp_path / folder

    return add


@pytest.fixture
def train(cli):
    def run(*words, **learning):
        outcome = cli("train", "ConvNeXt-Atto", *words, *as_words(quick(**learning)))
        assert outcome.status == 0, outcome.err
        return outcome

    return run
