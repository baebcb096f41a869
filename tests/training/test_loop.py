import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import otx
from otx.algorithms.classification.network import FeatureMemory
from otx.api.errors import OTXError
from otx.training import features, optimizer
from otx.training.checkpoints import load_checkpoint, load_model
from otx.training.features import FeatureStore
from otx.training.head_warmup import assign_views
from otx.training.learner import Stream
from otx.training.loaders import load_epoch, rank_batch_size
from otx.training.parameters import TrainerParameters, parse_duration
from otx.training.ranks import Ranks
from otx.training.state import RunState
from tests.support import last_state, quick
from tests.training import odd_tasks

CPU = torch.device("cpu")


def last_weights(run):
    return last_state(run.output)["weights"]


def test_the_head_is_fitted_on_a_frozen_backbone_and_then_its_last_layers_are_tuned(train, colour_run):
    head_only = train(num_iters=1)
    pretrained = torch.load(quick()["model.pretrained_weights"])
    assert head_only.metrics["validation"]["Accuracy"] == 1
    last = "layer4.0.conv1.weight"
    assert torch.equal(last_weights(head_only)[f"backbone.body.network.{last}"], pretrained[last])
    assert [epoch["stage"] for epoch in colour_run.metrics["epochs"]] == ["head", "fine-tune"]
    tuned = last_weights(colour_run)
    assert not torch.equal(tuned[f"backbone.body.network.{last}"], pretrained[last])
    assert torch.equal(tuned["backbone.body.network.conv1.0.weight"], pretrained["conv1.0.weight"])
    assert torch.equal(tuned["backbone.body.network.bn1.running_mean"], pretrained["bn1.running_mean"])


def test_the_best_model_is_kept_when_fine_tuning_ruins_it(train, colours):
    run = train(learning_rate=0.1, backbone_rate_factor=1, num_iters=30, early_stop_patience=2)
    assert (run.metrics["best_epoch"], run.metrics["stop_reason"]) == (1, "no gain on validation")
    assert len(run.metrics["epochs"]) < 10
    assert otx.evaluate(load_weights=run, test_data_roots=colours, output=run.output)["Accuracy"] == 1


def test_curves_reach_tensorboard(colour_run):
    events = EventAccumulator(str(colour_run.output / "logs")).Reload()
    expected = [(epoch["epoch"], pytest.approx(epoch["losses"]["loss"])) for epoch in colour_run.metrics["epochs"]]
    assert [(point.step, point.value) for point in events.Scalars("train/loss")] == expected


def test_a_run_depends_on_its_seed_but_not_on_threads_or_cache(train, colour_run):
    frugal = train(flags={"mem_cache_size": "1KiB"}, num_workers=0)
    torch.testing.assert_close(last_weights(frugal), last_weights(colour_run), rtol=0, atol=0)
    other = train(name="other", flags={"seed": 1})
    assert not torch.equal(last_weights(other)["head.linear.weight"], last_weights(colour_run)["head.linear.weight"])


def test_a_spent_time_budget_still_gives_a_validated_model(train):
    run = train(num_iters=1000, flags={"time_budget": "1m", "started": time.time() - 61})
    assert (run.metrics["stop_reason"], len(run.metrics["epochs"])) == ("time budget", 1)
    assert load_model(run.weights, "").metadata.validation == run.metrics["validation"]


def test_the_time_budget_ends_fine_tuning_with_a_low_learning_rate(train):
    run = train(num_iters=1000, enable_early_stopping=False, flags={"time_budget": 4})
    rates = [epoch["learning_rate"] for epoch in run.metrics["epochs"][1:]]
    assert run.metrics["stop_reason"] == "time budget"
    assert len(rates) < 999
    assert len(rates) < 6 or rates[-1] < max(rates)


@pytest.mark.parametrize("batch_size", [1, 10, 2048])
def test_any_batch_size_trains_from_scratch(colours, tmp_path, batch_size):
    params = quick(batch_size=batch_size, num_iters=1) | {"model.pretrained": False}
    del params["learning_parameters.head_steps"]
    (epoch,) = otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path, params=params).metrics["epochs"]
    assert epoch["stage"] == "fine-tune"
    assert epoch["losses"]["loss"] > 0


def test_steps_whose_loss_is_nan_are_skipped_with_one_warning(train, caplog):
    run = train(odd_tasks.SometimesNan, num_iters=3)
    assert all(weight.isfinite().all() for weight in last_weights(run).values())
    assert caplog.text.count("not a number") == 1


def test_lasting_nan_falls_back_to_fp32_then_fails_with_a_good_checkpoint(train, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(optimizer, "half_precision_type", lambda device: torch.bfloat16)
    with pytest.raises(OTXError, match="last good checkpoint"):
        train(odd_tasks.AlwaysNan, num_iters=10, enable_early_stopping=False)
    best, run = load_checkpoint(tmp_path / "run" / "checkpoints" / "last.pth")
    assert "goes on in FP32" in caplog.text
    assert best.metadata.validation["Accuracy"] == 1
    assert all(weight.isfinite().all() for weight in run["weights"].values())


def test_a_batch_that_does_not_fit_is_split_and_learns_the_same(train, caplog):
    learning = {"batch_size": 8, "mixed_precision": False}  # bfloat16 rounds a part otherwise than the whole
    split, whole = train(odd_tasks.Greedy, **learning), train(name="whole", **learning)
    assert "now runs in 4 parts" in caplog.text
    assert split.metrics["epochs"][1]["losses"] == pytest.approx(whole.metrics["epochs"][1]["losses"], rel=1e-3)
    with pytest.raises(OTXError, match=r"Out of memory.*batch_size"):
        train(odd_tasks.Greedy, name="fixed", auto_adapt_batch_size="None")


def test_a_learner_without_gradients_sees_each_example_once(train):
    run = train(odd_tasks.WithoutGradients, num_iters=5)
    assert [epoch["stage"] for epoch in run.metrics["epochs"]] == ["collect"]
    assert last_weights(run)["seen"] == 21


def test_a_small_validation_set_is_warned_of(train, caplog):
    train(num_iters=1)
    assert "9 validation images are too few" in caplog.text


def test_warm_up_does_not_use_up_patience():
    state, patient = RunState(), TrainerParameters(num_iters=50, early_stop_start=0, early_stop_patience=2)
    state.update_best([0.9, 0], patient, warming_up=False)
    for _ in range(5):
        assert not state.update_best([0.1, 0], patient, warming_up=True)
    state.update_best([0.1, 0], patient, warming_up=False)
    assert state.reason_to_stop(patient) == ""
    state.update_best([0.1, 0], patient, warming_up=False)
    assert state.reason_to_stop(patient) == "no gain on validation"


def test_a_rising_tiebreak_keeps_a_run_going_while_the_metric_stands_still():
    state, settings = RunState(), TrainerParameters(num_iters=50, early_stop_start=0, early_stop_patience=1)
    for score in ([0.9, 0.5], [0.8, 0.6], [0.8, 0.7]):
        state.update_best(score, settings, warming_up=False)
    assert state.reason_to_stop(settings) == "" and state.best_score == [0.9, 0.5]
    state.update_best([0.8, 0.7], settings, warming_up=False)
    assert state.reason_to_stop(settings) == "no gain on validation"


def test_features_beyond_the_limit_spill_to_a_file_without_a_name(tmp_path):
    store = FeatureStore(100, tmp_path, spills=True)
    for number in range(5):
        store.add({"target": torch.tensor(number), "features": [torch.full((20,), number).half()]})
    assert [(int(store[n]["target"]), int(store[n]["features"][0][0])) for n in (4, 0, 2)] == [(4, 4), (0, 0), (2, 2)]
    assert sum(isinstance(entry, dict) for entry in store._entries) == 2
    assert list(tmp_path.iterdir()) == []
    store.close()


def test_features_that_are_read_once_or_do_not_fit_are_computed_again(train, colour_run, monkeypatch):
    written, to_bytes, frugal = [], features._to_bytes, {"mem_cache_size": "1KiB"}
    monkeypatch.setattr(features, "_to_bytes", lambda entry: written.append(entry) or to_bytes(entry))
    train(name="read once", flags=frugal, num_iters=1, head_steps=2)
    monkeypatch.setattr(features.shutil, "disk_usage", lambda folder: SimpleNamespace(free=10))
    without_room = train(flags=frugal)
    assert written == []
    actual, expected = last_weights(without_room), last_weights(colour_run)
    # These are features rounded to 8 bits, of which a few lie on the edge between two steps.
    steps = (actual.pop("memory.packed").int() - expected.pop("memory.packed").int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 1e-3
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_the_class_memory_keeps_the_latest_vectors_of_each_label():
    memory = FeatureMemory(1024, 1)  # four for each
    for values, labels in (([1.0, 2.0, 3.0], [0, 1, 0]), ([4.0, 5.0, 6.0, 7.0, 8.0, 9.0], [0, 2, 2, 2, 2, 2])):
        memory.add(torch.tensor(values)[:, None], torch.nn.functional.one_hot(torch.tensor(labels), 1024).bool())
    memory.add(torch.ones(2, 1), torch.zeros(2, 1024, dtype=torch.bool))
    assert memory.vectors[:4, :, 0].tolist() == [[4, 1, 3, 1], [2, 2, 2, 2], [5, 6, 7, 8], [0, 0, 0, 0]]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(examples=st.integers(1, 40), wanted=st.integers(1, 20), size=st.integers(1, 4))
def test_ranks_draw_full_batches_that_cover_the_data(examples, wanted, size):
    stream = {"main": Stream(examples, lambda index, random: {"index": index})}
    batch = rank_batch_size(wanted, examples, Ranks(CPU, 0, size))
    steps = range(-(-examples // (batch * size)))
    draws = [
        draw["main"]
        for rank in range(size)
        for draw in load_epoch(stream, batch, steps, Ranks(CPU, rank, size), (0,), 0)
    ]
    counts = np.bincount([example["index"] for draw in draws for example in draw], minlength=examples)
    assert {len(draw) for draw in draws} == {batch}
    assert counts.min() >= max(1, counts.max() - 1)
    shards = [assign_views(examples, range(2), 1000, Ranks(CPU, rank, size), 0) for rank in range(size)]
    assert all(shards)
    assert {pair for shard in shards for pair in shard} == {(view, n) for view in range(2) for n in range(examples)}


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("45s", 45), ("10m", 600), ("1h 30M", 5400), ("1.5min", 90)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
