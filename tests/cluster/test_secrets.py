"""No secret is saved with a job, by otx or by the cluster."""

import json
from pathlib import Path

import pytest
import yaml

from otx.cluster.fan_out import JobStarter
from otx.cluster.node import Node
from otx.experiments.run.submission import Submission
from tests.cluster.commands import train_words

SECRET = "opensesame"


@pytest.fixture
def submit(cli, colours, idle_slurm):
    def submit(backend, settings, *flags):
        Path("cluster.yaml").write_text(yaml.safe_dump({backend: settings}))
        outcome = cli(*train_words(colours, "run", "--submit", backend, "--config", "cluster.yaml", *flags))
        assert SECRET not in outcome.out + outcome.err
        assert not files_with_the_secret("run")
        return outcome

    return submit


@pytest.fixture
def old_record(submit):
    """As otx wrote it while it let secrets through."""
    assert submit("slurm", {}).status == 0
    path = Path("run/job/attempt-1/job.json")
    record = json.loads(path.read_text())
    record["settings"]["setup"] = [f"export DB_PASSWORD={SECRET}"]
    path.write_text(json.dumps(record))
    return path


def files_with_the_secret(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("backend", "settings", "phrases"),
    [
        ("slurm", {"env": {"DB": f"postgresql://me:{SECRET}@db/runs"}}, ["slurm.env", "DB", "pass_env"]),
        ("slurm", {"env": {"STORE": f"AccountName=me;AccountKey={SECRET}"}}, ["slurm.env", "STORE"]),
        ("slurm", {"setup": ["module load cuda", f"login --password {SECRET}"]}, ["slurm.setup", "entry 2", "${NAME}"]),
        ("slurm", {"options": {"export": f"ALL,HF_TOKEN={SECRET}"}}, ["slurm.options", "export"]),
        ("slurm", {"python": f"env API_KEY={SECRET} python"}, ["slurm.python"]),
        ("ray", {"address": f"me:{SECRET}@127.0.0.1"}, ["ray.address", "RAY_JOB_HEADERS"]),
        ("ray", {"env": {"HF_TOKEN": SECRET}}, ["ray.env", "ray start"]),
        ("ray", {"pass_env": ["PATH"]}, ["ray.pass_env", "ray start", "Kubernetes Secret"]),
        ("azureml", {"pass_env": ["PATH"]}, ["azureml.pass_env", "Key Vault"]),
        ("azureml", {"data": {"photos": f"https://store/box?sv=1&sig={SECRET}"}}, ["azureml.data", "datastore"]),
    ],
)
def test_a_secret_in_the_settings_is_refused_with_the_clusters_own_remedy(submit, backend, settings, phrases):
    submit(backend, settings, "--dry-run").assert_refused("cluster.yaml", *phrases)


def test_a_secret_is_known_by_its_value_and_in_a_tag(submit, monkeypatch):
    submit("slurm", {}, "--tag", f"password={SECRET}").assert_refused("tag would save a secret")
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    submit("slurm", {"setup": f"sign-in {SECRET}"}).assert_refused("slurm.setup", "the value of HUB_TOKEN")


def test_a_login_in_rays_own_variable_is_refused(submit, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"http://me:{SECRET}@127.0.0.1:0")
    submit("ray", {}).assert_refused("RAY_ADDRESS", "RAY_JOB_HEADERS")


def test_settings_that_only_name_a_secret_are_kept_as_they_are(submit, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    settings = {"pass_env": ["HUB_TOKEN"], "setup": ["login --password ${HUB_TOKEN}"]}
    settings["env"] = {"DB": "postgresql://db/runs?sslmode=require", "GOOGLE_APPLICATION_CREDENTIALS": "/etc/key.json"}
    assert "\nlogin --password ${HUB_TOKEN}\n" in submit("slurm", settings, "--dry-run").out
    assert submit("slurm", settings).status == 0
    assert settings.items() <= vars(Submission.find("run").settings).items()


def test_a_job_that_a_passed_variable_does_not_reach_says_so(submit, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert submit("slurm", {"pass_env": ["HUB_TOKEN"]}).status == 0
    monkeypatch.delenv("HUB_TOKEN", raising=False)
    assert Node(Path("run/job/attempt-1/job.json")).run() == 2
    assert "HUB_TOKEN of pass_env has not reached the job" in capsys.readouterr().err


def test_an_old_record_opens_and_its_secret_reaches_no_new_attempt(cli, old_record):
    assert cli("jobs", "status", "run").status == 0
    cli("train", "--run-recovery-id", "run").assert_refused("slurm.setup", "pass_env", "--config")
    Path("mended.yaml").write_text("slurm: {setup: []}")
    assert cli("train", "--run-recovery-id", "run", "--config", "mended.yaml").status == 0
    assert Submission.find("run").attempt == 2
    assert files_with_the_secret("run") == [old_record]


def test_the_trials_of_an_old_record_stay_on_its_own_node(old_record, tmp_path, monkeypatch, caplog):
    executor = JobStarter(Submission.read(old_record))
    monkeypatch.setattr(executor, "_is_idle", lambda: False)
    executor.start(1, tmp_path / "trial-1" / ".work")
    assert "waits for this job's own node" in caplog.text
    assert files_with_the_secret("run") == [old_record]


def test_a_url_that_the_job_would_get_without_its_login_is_refused(submit):
    outcome = submit("slurm", {}, "--remote-dir", f"memory://me:{SECRET}@runs/first", "--dry-run")
    outcome.assert_refused("--remote-dir has a login")
