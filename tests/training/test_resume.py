import resource
import shutil
import signal
import subprocess

import pytest
import torch

import otx
from otx.api.errors import OTXError
from otx.training import trainer
from otx.training.checkpoints import load_checkpoint
from otx.training.events import EpochResult, Progress
from tests.support import OTX, as_words, quick, read_json

LONG = {"num_iters": 16, "enable_early_stopping": False, "use_muon": True}  # both optimizers then have a state


@pytest.fixture(scope="module")
def unbroken(colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return otx.train("ConvNeXt-Atto", train_data_roots=colours, output=folder, deterministic=True, params=quick(**LONG))


def assert_same_run(folder, unbroken):
    (best, run), (wanted_best, wanted) = (
        load_checkpoint(each / "checkpoints/last.pth") for each in (folder, unbroken.output)
    )
    torch.testing.assert_close(run["weights"], wanted["weights"], rtol=0, atol=0)
    torch.testing.assert_close(best.weights, wanted_best.weights, rtol=0, atol=0)
    assert [epoch["losses"] for epoch in read_json(folder / "metrics.json")["epochs"]] == [
        epoch["losses"] for epoch in unbroken.metrics["epochs"]
    ]
    assert (run["state"]["best_score"], run["state"]["epochs_without_improvement"]) == (
        wanted["state"]["best_score"],
        wanted["state"]["epochs_without_improvement"],
    )


@pytest.mark.parametrize(
    ("request_", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"]
)
def test_a_stopped_process_resumes_with_no_other_flag(colours, unbroken, tmp_path, cli, request_, status):
    folder = tmp_path / "my run"
    line = [
        *OTX,
        "train",
        "ConvNeXt-Atto",
        "--train-data-roots",
        colours,
        "-o",
        folder,
        "--deterministic",
        *as_words(quick(**LONG)),
    ]

    def heed_ctrl_c():  # a shell starts background jobs with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        next(text for text in process.stderr if text.startswith("Epoch 2 ("))
        process.send_signal(request_)
        rest = process.stderr.read()
    assert process.returncode == status
    assert "Traceback" not in rest
    assert request_ == signal.SIGKILL or f"--resume-from '{folder}'" in rest
    assert not (folder / "metrics.json").exists()
    assert cli("train", "--resume-from", folder).status == 0
    assert_same_run(folder, unbroken)


@pytest.mark.parametrize("moment", [("Computing features", 8), ("Epoch 3", 4)])
def test_a_run_resumes_from_before_its_first_checkpoint_and_from_within_an_epoch(
    unbroken, tmp_path, monkeypatch, moment
):
    def interrupt(event):
        if isinstance(event, Progress) and (event.activity, event.done) == moment:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        otx.train(config=unbroken.output / "config.yaml", output=tmp_path, progress=interrupt)
    otx.train(resume_from=tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(unbroken, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(event):
        if isinstance(event, EpochResult) and event.epoch == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (unbroken.weights.stat().st_size * 2, limits[1]))

    try:
        with pytest.raises(OTXError, match=r"last.pth: cannot be written \(File too large\)"):
            otx.train(config=unbroken.output / "config.yaml", output=tmp_path, progress=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.rglob("*.partial"))
    otx.train(resume_from=tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_finished_or_early_stopped_run_goes_on_with_a_higher_limit(colours, cli, tmp_path):
    run = otx.train(
        "ConvNeXt-Atto", train_data_roots=colours, output="run", params=quick(num_iters=9, early_stop_patience=1)
    )
    assert (run.metrics["stop_reason"], len(run.metrics["epochs"])) == ("no gain on validation", 3)
    assert len(otx.train(resume_from="run/models/weights.pth").metrics["epochs"]) == 3
    assert cli("train", "--resume-from", "run", "params", "--learning_parameters.num_iters", 10).status == 0
    assert len(read_json("run/metrics.json")["epochs"]) == 4
    assert read_json("run/config.json")["learning_parameters"]["num_iters"] == 10


def test_a_checkpoint_alone_resumes_with_a_new_setting(colour_run, tmp_path):
    checkpoint = shutil.copy(colour_run.output / "checkpoints" / "last.pth", tmp_path)
    params = {"learning_parameters": {"num_iters": 3, "learning_rate": 1e-6}}
    epochs = otx.train(resume_from=checkpoint, output=tmp_path / "more", params=params).metrics["epochs"]
    assert epochs[:2] == colour_run.metrics["epochs"]
    assert 0 < epochs[2]["learning_rate"] <= 1e-6


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--seed", 5], "cannot change seed"),
        (["params", "--model.backbone", "resnet50"], "cannot change model.backbone"),
        (["params", "--learning_parameters.head_steps", 5], "cannot change learning_parameters.head_steps"),
        (["DeiT-Tiny"], "cannot change template"),
    ],
)
def test_what_a_resumed_run_cannot_change_is_refused(colour_run, cli, words, phrase):
    before = (colour_run.output / "config.yaml").read_bytes()
    cli("train", "--resume-from", colour_run.output, *words).assert_refused(phrase)
    assert (colour_run.output / "config.yaml").read_bytes() == before


def test_moved_data_resumes_but_changed_data_does_not(colour_run, colours, cli, tmp_path):
    moved = shutil.copytree(colours, tmp_path / "moved")
    assert cli("train", "--resume-from", colour_run.output, "--train-data-roots", moved, "-o", "a").status == 0
    (moved / "train" / "grün" / "0.png").unlink()
    cli("train", "--resume-from", colour_run.output, "--train-data-roots", moved, "-o", "b").assert_refused(
        "have changed"
    )


def test_two_runs_cannot_share_a_folder(colour_run, cli, tmp_path):
    def resume_meanwhile(event):
        if isinstance(event, EpochResult):
            outcomes.append(cli("train", "--resume-from", tmp_path))

    outcomes = []
    otx.train(config=colour_run.output / "config.yaml", output=tmp_path, progress=resume_meanwhile)
    outcomes[0].assert_refused("another otx command is writing here")
