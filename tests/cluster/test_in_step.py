"""What every rank must agree on, whatever its share of the data."""

import pytest
import torch

from otx.algorithms.preparing import prepare_job
from otx.api.parameters import with_values
from otx.api.templates import installed_template
from otx.data.digests import with_digests
from otx.testing.distributed import Ranks, in_ranks
from otx.training.devices import Devices
from otx.training.job import TrainingData, TrainOptions
from otx.training.trainer import Trainer
from otx.training.validation import validate
from tests.algorithms.detection.scenes import TINY, scene, schema_of


@in_ranks(2, timeout=600)
def test_a_rank_without_objects_keeps_step_and_any_validation_set_scores_as_on_one(ranks, tmp_path):
    objects = [scene(64, 64, [[20 + 5 * number, 30, 20, 16, 0]], [number % 2]) for number in range(5)]
    template = installed_template("instance-resnet18")
    values = {"num_iters": 3, "batch_size": 4, "input_size": "64x64"}
    settings = with_values(template.default_settings(), TINY | {"learning_parameters": values}, "the test")
    train = with_digests([objects[0], *[scene(64, 64, [])] * 3])  # so in each step, one rank has no object
    data = TrainingData(schema_of(), train, with_digests(objects))
    job = prepare_job(template, settings, frozenset(), data, TrainOptions(folder=tmp_path, devices=Devices()))
    trainer = Trainer(job, ranks)
    assert trainer.run().fine_tune_steps == 3
    torch.testing.assert_close(*ranks.gather(trainer.learner.state_dict()), rtol=0, atol=0)

    for count in (1, 2, 5):  # fewer than the ranks, as many, and a number that they do not divide
        shared, alone = (
            validate(trainer.learner, trainer.job.pipeline, objects[:count], each)
            for each in (ranks, Ranks(ranks.device))
        )
        assert shared.metrics == alone.metrics
        assert len(shared.answers) == count

    # A tensor of any layout is broadcast, but a plugin's own call is held to the rules of NCCL.
    turned = torch.arange(6).view(2, 3).add(ranks.rank).T
    ranks.broadcast([turned])
    assert turned.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(ValueError, match="not contiguous"):
        torch.distributed.broadcast(turned, 0)
