"""The seams of the trainer: its callbacks, the names that a learner may override, and the shared feature cache."""

from dataclasses import replace

import pytest
import torch

from otx.training import callbacks
from otx.training.distributed import launch
from otx.training.events import Progress
from otx.training.trainer import Callback


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def before_train(self, trainer):
        self.calls.append("before_train")

    def reason_to_stop(self, trainer):
        return "enough" if trainer.state.epoch == 2 else ""

    def before_epoch(self, trainer):
        self.calls.append(f"before {trainer.stage}")
        if trainer.stage == "fine-tune":
            trainer.set_train_items(trainer.train_items[:8])

    def after_epoch(self, trainer, result):
        self.calls.append(f"after epoch {result.epoch}, {trainer.state.fine_tune_steps} steps")

    def after_train(self, trainer):
        self.calls.append(f"after_train: {trainer.state.stop_reason}")


def test_a_callback_sees_each_epoch_changes_the_items_and_stops_the_run(train, monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(callbacks, "build_callbacks", lambda trainer: [recorder])
    assert train(num_iters=9).metrics["stop_reason"] == "enough"
    assert recorder.calls == [
        "before_train",
        "before head",
        "after epoch 1, 0 steps",
        "before fine-tune",
        "after epoch 2, 2 steps",
        "after_train: enough",
    ]


@pytest.fixture
def train_with_cache(train, tmp_path, monkeypatch):
    """Train with one shared feature cache. Returns the weights, and how many batches went through the backbone."""
    run_job = launch.run_job
    monkeypatch.setattr(
        launch, "run_job", lambda job, ranks: run_job(replace(job, shared_features=tmp_path / "cache"), ranks)
    )

    def run(name, **learning):
        events = []
        done = train(name=name, flags={"progress": events.append}, num_iters=1, **learning)
        computed = sum(isinstance(each, Progress) and each.activity == "Computing features" for each in events)
        return torch.load(done.weights)["weights"], computed

    return run


def test_jobs_share_features_unless_a_setting_changes_them(train_with_cache):
    assert train_with_cache("first")[1] == 3
    assert train_with_cache("other_rate", head_learning_rate=0.01)[1] == 0
    assert train_with_cache("other_size", input_size="96x96")[1] == 3


def test_a_cached_feature_that_is_cut_short_is_computed_again(train_with_cache, tmp_path):
    first, _ = train_with_cache("first", mixed_precision=False)
    for number, path in enumerate(sorted((tmp_path / "cache").rglob("*.pt"))):
        path.write_bytes(path.read_bytes()[: 50 * number])
    again, computed = train_with_cache("again", mixed_precision=False)
    assert computed == 3
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert train_with_cache("mended", mixed_precision=False)[1] == 0
