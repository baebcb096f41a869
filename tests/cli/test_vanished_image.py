import shutil

import pytest

import otx
from otx.api.errors import InputError
from otx.training.events import EpochResult
from tests.support import quick


def test_an_image_that_vanishes_in_training_is_named_with_advice_that_works(colours, tmp_path):
    data, run = shutil.copytree(colours, tmp_path / "data"), tmp_path / "run"
    image, aside = data / "train/青/0.png", tmp_path / "aside.png"

    def move_away(event):
        if isinstance(event, EpochResult):
            image.rename(aside)

    with pytest.raises(InputError, match=r"青/0\.png: No such file.* put it back .*--resume-from"):
        otx.train(
            "ConvNeXt-Atto", train_data_roots=data, output=run, mem_cache_size=0, params=quick(), progress=move_away
        )
    aside.rename(image)
    assert len(otx.train(resume_from=run).metrics["epochs"]) == 2
