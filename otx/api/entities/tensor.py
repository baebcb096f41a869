"""An array as metadata."""

from dataclasses import dataclass

import numpy as np

from otx.api.entities.media import Array
from otx.api.entities.metadata import IMetadata


@dataclass(eq=False)
class TensorEntity(IMetadata):
    """A named array, such as `probabilities` or `representation_vector`."""

    name: str
    numpy: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numpy.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorEntity) and np.array_equal(self.numpy, other.numpy)
