import time
from pathlib import Path

import pytest
import torch

import otx
from otx.experiments import remote
from otx.training.events import EpochResult
from tests.experiments.run.s3_server import SECRET, WEED, S3Server
from tests.support import last_state, quick, read_json

needs_weed = pytest.mark.skipif(not WEED, reason="SeaweedFS's weed is neither on the PATH nor in OTX_WEED")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (server.environment | {"XDG_CACHE_HOME": str(server.folder / "cache")}).items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def last_weights(folder):
    return last_state(folder)["weights"]


@needs_weed
def test_a_run_resumes_and_loads_from_its_url(s3, colours, cli, train, monkeypatch):
    def interrupt(event):
        if isinstance(event, EpochResult) and event.epoch == 2:
            raise KeyboardInterrupt

    url, words = "s3://runs/grün 1", {"train_data_roots": colours, "params": quick(num_iters=3)}
    with pytest.raises(KeyboardInterrupt):
        otx.train("ConvNeXt-Atto", **words, output="lost", remote_dir=url, progress=interrupt)
    outcome = cli("train", "--resume-from", url, "-o", "resumed")
    assert outcome.status == 0, outcome.err
    assert "Epoch 2" not in outcome.err
    unbroken = otx.train("ConvNeXt-Atto", **words, output="unbroken")
    torch.testing.assert_close(last_weights("resumed"), last_weights("unbroken"), rtol=0, atol=0)
    image = colours / "test/青/0.png"
    assert (
        otx.load(url).predict(image)
        == otx.load(f"{url}/models/weights.pth").predict(image)
        == otx.load(unbroken).predict(image)
    )
    assert train("--load-weights", url, "-o", "next").status == 0
    assert read_json("next/config.json")["load_weights"] == url
    assert not [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]

    train("--remote-dir", url, "-o", "second").assert_refused(url, "holds a run already")
    cli("train", "--resume-from", "s3://runs/none").assert_refused("s3://runs/none", "not a training run")
    cli("export", "--load-weights", "s3://runs/none").assert_refused("s3://runs/none", "holds no model")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    train("--remote-dir", "s3://runs/other", "-o", "second").assert_refused("s3://runs/other", "cannot be written")
    assert not Path("second").exists()


@needs_weed
def test_training_goes_on_while_the_server_is_down(s3, colours, tmp_path, caplog):
    def outage(event):
        if isinstance(event, EpochResult) and event.epoch == 1:
            s3.stop()
        if isinstance(event, EpochResult) and event.epoch == 3:
            deadline = time.monotonic() + 120
            while "cannot be reached" not in caplog.text:
                assert time.monotonic() < deadline
                time.sleep(0.1)
            s3.start()

    url, params = "s3://runs/outage", quick(num_iters=4, enable_early_stopping=False)
    run = otx.train(
        "ConvNeXt-Atto",
        train_data_roots=colours,
        output=tmp_path / "run",
        remote_dir=url,
        params=params,
        progress=outage,
    )
    assert caplog.text.count("cannot be reached") == 1
    for name in ("metrics.json", "run.json", "models/weights.pth", "checkpoints/last.pth", "report.html"):
        remote.Remote(url).download(name, tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == (run.output / name).read_bytes()


def test_an_upload_that_fails_to_the_end_is_an_error_and_can_be_made_up_for(train, cli, monkeypatch):
    Path("share").mkdir()
    Path("share/models").write_text("a file where the folder should go")
    monkeypatch.setattr("otx.experiments.run.remote_copy._LAST_TRIES", 1)
    outcome = train("--remote-dir", "share", "-o", "run")
    assert (outcome.status, "To upload them: otx train --resume-from run" in outcome.err) == (1, True)
    Path("share/models").unlink()
    assert cli("train", "--resume-from", "run").status == 0
    assert Path("share/models/weights.pth").read_bytes() == Path("run/models/weights.pth").read_bytes()
    train("--remote-dir", "other/copy", "-o", "other").assert_refused("within the run's own folder")
    train("--remote-dir", "s4://me:opensesame@host/run").assert_refused("s4://host/run", "cannot be opened")


def test_replacing_a_remote_run_removes_its_trials_and_keeps_other_files(train):
    earlier = ("run.json", "hpo/study.json", "hpo/trial_0/otx.log")
    others = ("notes.txt", "cross_validation/mine.txt")
    for name in (*earlier, *others):
        Path("share", name).parent.mkdir(parents=True, exist_ok=True)
        Path("share", name).write_text('{"key": "of an earlier run"}')
    assert train("--remote-dir", "share", "-o", "run", "--force").status == 0
    assert not [file for file in Path("share/hpo").rglob("*") if file.is_file()]
    assert all(Path("share", name).is_file() for name in others)


@needs_weed
@pytest.mark.parametrize("megabytes", [1, 110])  # s3fs sends 100 or more in parts
def test_an_upload_that_breaks_off_leaves_the_good_file(s3, megabytes, tmp_path, monkeypatch):
    (file := tmp_path / "last.pth").write_bytes(b"good")
    store = remote.Remote("s3://runs/broken")
    store.upload(file, "last.pth")
    file.write_bytes(bytes(megabytes << 20))
    call = store.fs._call_s3

    async def unplug(method, *arguments, **keywords):
        if method == "put_object" or keywords.get("PartNumber") == 2:
            raise ConnectionError("unplugged")
        return await call(method, *arguments, **keywords)

    monkeypatch.setattr(store.fs, "_call_s3", unplug)
    with pytest.raises(ConnectionError, match="unplugged"):
        store.upload(file, "last.pth")
    store.download("last.pth", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"good"
