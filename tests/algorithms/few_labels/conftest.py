import shutil

import pytest

from otx.testing.datasets import write_coco, write_mask_folders


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    root = tmp_path_factory.mktemp("bars")
    write_coco(root / "objects")
    write_mask_folders(root / "pixels")
    return root


@pytest.fixture
def subset_of(colours, tmp_path):
    """Copies some classes of some subsets, and at most so many images of each."""

    def copy(name, classes, subsets=("train", "val"), most=99):
        for subset in subsets:
            for label in classes:
                (tmp_path / name / subset / label).mkdir(parents=True)
                for file in sorted((colours / subset / label).iterdir())[:most]:
                    shutil.copy(file, tmp_path / name / subset / label)
        return tmp_path / name

    return copy
