import numpy as np
import pytest

from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.runtime.items import Item
from otx.runtime.media.images import ArraySource

COLOURS = np.array([[20, 20, 20], [230, 40, 40], [40, 230, 40], [40, 40, 230], [128, 128, 128]], np.uint8)


@pytest.fixture
def schema_of():
    def make(*names):
        return LabelSchemaEntity.from_labels([LabelEntity(n, Domain.SEGMENTATION, id=i) for i, n in enumerate(names)])

    return make


@pytest.fixture(scope="session")
def painted():
    """An item whose pixels have the colour of their class; ignored ones are grey."""

    def make(indices, **fields):
        indices = np.asarray(indices, np.int16)
        return Item(ArraySource(COLOURS[indices]), "a", *indices.shape[::-1], index_map=lambda: indices, **fields)

    return make


@pytest.fixture(scope="session")
def blocks():
    def make(seed, height, width, side=16, classes=4):
        coarse = np.random.default_rng(seed).integers(classes, size=(height // side + 1, width // side + 1))
        return coarse.repeat(side, 0).repeat(side, 1)[:height, :width]

    return make
