"""Azure ML without its service. The SDK's schema is real, and so is the job's command, which runs here."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import yaml

from otx.cluster.azure_ml import _STATES, AzureML
from otx.experiments.run.submission import Submission
from tests.cluster.commands import train_words
from tests.cluster.plugin import write_plugin
from tests.support import read_json

ml = pytest.importorskip("azure.ai.ml", reason="run by `tox -e azureml`")
SETTINGS = {"subscription_id": "0", "resource_group": "group", "workspace": "space", "compute": "gpus"}
SETTINGS |= {"image": "azureml:otx-env:3", "python": sys.executable}


class Service:
    """Stands in for the service behind the SDK's own signatures. A job runs when its log is streamed."""

    def __init__(self, folder):
        self.folder, self.statuses, self.sent = folder, {}, {}
        self.compute = create_autospec(ml.operations.ComputeOperations, instance=True)
        self.compute.get.return_value = ml.entities.AmlCompute(name="gpus", max_instances=2)
        self.jobs = create_autospec(ml.operations.JobOperations, instance=True)
        for name in ("create_or_update", "get", "stream", "download", "begin_cancel"):
            getattr(self.jobs, name).side_effect = getattr(self, name)

    def create_or_update(self, job):
        from azure.ai.ml.entities._job.to_rest_functions import to_rest_job_object

        assert job._validate(raise_error=True).passed
        self.sent[job.name] = to_rest_job_object(job).properties
        shutil.copytree(job.code, self.folder / job.name / "wd")
        self.statuses[job.name] = "Queued"
        return SimpleNamespace(name=job.name, studio_url="its page")

    def get(self, name):
        return SimpleNamespace(status=self.statuses[name])

    def begin_cancel(self, name):
        self.statuses[name] = "Canceled"

    def stream(self, name):
        sent, home = self.sent[name], self.folder / name
        mounts = {"outputs.run": home / "mounted run"}
        for key, entry in sent.inputs.items():
            mounts[f"inputs.{key}"] = (shutil.copytree if Path(entry.uri).is_dir() else shutil.copy)(
                entry.uri, home / key
            )
        (store := self.stored(name)).mkdir(parents=True, exist_ok=True)
        mounts["outputs.run"].symlink_to(store)
        command = re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(mounts[match[1]]), sent.command)
        with (home / "std_log.txt").open("w") as log:
            streams = {"stdout": log, "stderr": log, "env": os.environ | dict(sent.environment_variables or {})}
            status = subprocess.run(["bash", "-c", command], cwd=home / "wd", **streams).returncode
        sys.stdout.write((home / "std_log.txt").read_text())
        self.statuses[name] = "Failed" if status else "Completed"
        if status:
            raise ml.exceptions.JobException("Exception: the job failed", no_personal_data_message="")

    def stored(self, name):
        return self.folder / self.sent[name].outputs["run"].uri.removeprefix("azureml://")

    def download(self, name, *, download_path, output_name=None):
        if output_name:
            shutil.copytree(self.stored(name), Path(download_path, "named-outputs", output_name))
        else:
            (logs := Path(download_path, "artifacts", "user_logs")).mkdir(parents=True)
            shutil.copy(self.folder / name / "std_log.txt", logs)


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(AzureML, "_client", stand_in := Service(tmp_path / "azure"))
    yield stand_in
    for name in stand_in.sent:
        shutil.rmtree(f"/tmp/{name.rpartition('-')[0]}", ignore_errors=True)


@pytest.fixture
def submit(cli, colours, tmp_path, service):
    def submit(*flags, template="ConvNeXt-Atto", **settings):
        (tmp_path / "azure.yaml").write_text(yaml.safe_dump({"azureml": SETTINGS | settings}))
        flags = "--submit", "azureml", "--config", "azure.yaml", *flags
        return cli(*train_words(colours, tmp_path / "run", *flags, template=template))

    return submit


def test_the_job_passes_the_schema_and_becomes_the_request_that_was_meant(submit, service, cli, colours, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret-value")
    flags = "--num-nodes", 2, "--max-run-duration", "2h", "--tag", "night"
    submit(*flags, pass_env=["HF_TOKEN"]).assert_refused("azureml.pass_env", "Key Vault")
    settings = {"env": {"MODE": "fast"}, "data": {str(colours): "azureml:colours:1"}}
    printed = submit(*flags, "--dry-run", **settings).out
    assert yaml.safe_load(printed)["environment_variables"] == {"MODE": "fast"}
    assert not service.sent

    assert submit(*flags, **settings).status == 0
    ((name, sent),) = service.sent.items()
    assert (sent.resources.instance_count, sent.distribution.process_count_per_instance) == (2, 1)
    assert sent.limits.timeout.total_seconds() == 7800
    assert (sent.tags["night"], dict(sent.environment_variables)) == ("", {"MODE": "fast"})
    assert sent.inputs["input_0"].uri == "colours:1"
    assert not any(b"a-secret-value" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert "queued" in cli("jobs").out
    cli("jobs", "logs", "run").assert_refused("--follow")
    assert "cancelled" in cli("jobs", "cancel", "run").out
    service.jobs.begin_cancel.assert_called_once_with(name)


def test_a_job_fails_and_is_recovered_on_other_mounts_and_its_results_come_back(submit, cli, tmp_path, colours):
    code = write_plugin(tmp_path / "code")
    flags = "--extra-code-directory", code, "--pytest-mark", "hopeless", "--wait"
    outcome = submit(*flags, template="travelling", image="registry.example/otx:1")
    assert (outcome.status, "Epoch 2 (" in outcome.out) == (1, True), outcome
    assert 'failures="1"' in Path("run/junit.xml").read_text()
    assert read_json("run/config.json")["train_data_roots"] == [str(colours)]

    more = "--pytest-mark", "after_training", "--wait", "params", "--learning_parameters.num_iters", 3
    outcome = cli("train", "--run-recovery-id", Submission.find("run").id, *more)
    assert (outcome.status, "Epoch 1 (" in outcome.out) == (0, False), outcome
    assert len(read_json("run/metrics.json")["epochs"]) == 3
    assert 'failures="0"' in Path("run/junit.xml").read_text()
    assert "Epoch 3 (" in cli("jobs", "logs", "run").out


def test_results_that_did_not_come_are_an_error_and_are_asked_for_again(submit, service, cli):
    assert submit().status == 0
    service.statuses[next(iter(service.sent))] = "Completed"
    service.jobs.download.side_effect = None
    for _ in range(2):
        outcome = cli("jobs", "results", "run")
        assert (outcome.status, "gave none of its results" in outcome.err) == (1, True), outcome


def test_what_is_refused_before_submission(submit, service):
    submit(compute="", workspace="").assert_refused("azureml.workspace, azureml.compute")
    submit(image="azureml:not/an-id").assert_refused("schema refuses")
    submit("--num-nodes", 3).assert_refused("at most 2 nodes")
    submit("--num-nodes", 2, "--cross-validation", 2).assert_refused("cannot spread")
    service.compute.get.side_effect = ml.exceptions.MlException("no such compute", no_personal_data_message="")
    assert "no such compute" in submit().err
    assert not service.sent
    assert not Path("run").exists()


def test_the_states_are_the_sdks_own():
    from azure.ai.ml.operations._run_history_constants import RunHistoryConstants

    assert _STATES.keys() <= set(RunHistoryConstants.ALL_STATUSES)
    ended = {name for name, state in _STATES.items() if state != "queued"}
    assert ended == set(RunHistoryConstants.TERMINAL_STATUSES) - {"Paused"}


def test_the_real_client_is_made_without_telemetry(monkeypatch, tmp_path):
    from otx.experiments.run.submission import AzureSettings

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: SimpleNamespace(get_token=pytest.fail))
    client = AzureML(Submission("otx-1", "azureml", AzureSettings(**SETTINGS), str(tmp_path), {}))._client
    assert (client.workspace_name, client._operation_config.enable_telemetry) == ("space", False)
