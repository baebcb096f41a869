"""Jobs on a real cluster of two nodes. `tox -e slurm` and `tox -e ray` start one, and run this on its login node."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from xml.etree import ElementTree

import psutil
import pytest
import yaml

from tests.cluster.commands import ENDLESS, train_words, until
from tests.cluster.plugin import write_plugin
from tests.support import OTX, last_state, read_json

BACKEND = os.environ.get("OTX_TEST_CLUSTER")
pytestmark = pytest.mark.skipif(not BACKEND, reason="run by `tox -e slurm` and `tox -e ray`")
only_slurm = pytest.mark.skipif(BACKEND != "slurm", reason="for Slurm")
only_ray = pytest.mark.skipif(BACKEND != "ray", reason="for Ray")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "the run's földer"


@pytest.fixture
def line(colours, tmp_path, run):
    """The words that submit the plugin's template, with these settings for the cluster."""
    code = write_plugin(tmp_path / "code")

    def line(*flags, cluster=None, **learning):
        shared = {"shared_folders": [str(tmp_path.parent), tempfile.gettempdir()]} if BACKEND == "slurm" else {}
        (path := tmp_path / "cluster.yaml").write_text(yaml.safe_dump({BACKEND: shared | (cluster or {})}))
        flags = "--submit", BACKEND, "--config", path, "--extra-code-directory", code, *flags
        return train_words(colours, run, *flags, template="travelling", **learning)

    return line


def recovery_id(text):
    return re.search(r"Recovery id: (\S+)", text)[1]


def listed(cli, *words):
    return json.loads(cli("jobs", *words, "--json").out)


def nothing_runs():
    lines = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    return not any(re.search(r"-m otx[. ]|submitit", line) for line in lines)


def test_two_nodes_run_a_copy_of_the_code_and_its_marked_tests(start, cli, line, run, tmp_path):
    command = start(*OTX, *line("--num-nodes", 2, "--wait", "--tag", "it's #1", "--pytest-mark", "after_training"))
    command.until_it_says("Recovery id")
    shutil.rmtree(tmp_path / "code")
    assert command.status() == 0, command.said
    assert command.said.count("Epoch 1 (") == 1
    assert "Ranks: 2 on CPU" in (run / "cli_report.log").read_text()
    cases = ElementTree.parse(run / "junit.xml").iter("testcase")
    assert [(case.get("name"), len(case)) for case in cases] == [("test_there_is_a_model", 0)]

    (job,) = listed(cli)
    assert (job["id"], job["state"], job["tags"]) == (recovery_id(command.said), "succeeded", ["it's #1"])
    assert job["metrics"]["validation"]["Accuracy"] == 1
    assert "Epoch 2 (" in cli("jobs", "logs", job["id"]).out
    assert str(run / "models" / "weights.pth") in cli("jobs", "results", run).out
    until(nothing_runs)


def test_a_job_that_hits_its_time_limit_is_recovered_on_two_nodes(start, cli, line, run):
    words = line("--max-run-duration", "1m", "--wait", cluster={"env": {"EPOCH_SECONDS": 0.5}}, **ENDLESS)
    command = start(*OTX, *words)
    assert command.status() == 143, command.said
    assert "timed out" in command.said
    state = last_state(run)["state"]
    assert state["stop_reason"] == "cancelled"  # so the signal had this checkpoint written
    name = recovery_id(command.said)
    assert listed(cli, "status", name)[0]["state"] == "timed out"

    more = [
        "--max-run-duration",
        "20m",
        "--num-nodes",
        2,
        "params",
        "--learning_parameters.num_iters",
        state["epoch"] + 2,
    ]
    command = start(*OTX, "train", "--run-recovery-id", name, "--wait", *more)
    assert command.status() == 0, command.said
    assert "Epoch 1 (" not in command.said
    assert [each["epoch"] for each in read_json(run / "metrics.json")["epochs"]] == list(range(1, state["epoch"] + 3))
    assert [(job["id"], job["attempt"], job["state"]) for job in listed(cli)] == [(name, 2, "succeeded")]


def test_a_failed_job_is_recovered_and_then_its_tests_fail(start, line, run, tmp_path):
    command = start(*OTX, *line("--wait", cluster={"env": {"FAIL_WITH": "a $(typo)"}}))
    assert command.status() == 1
    assert command.said.count("a $(typo)") == 1, command.said
    (tmp_path / "mended.yaml").write_text(f"{BACKEND}: {{env: {{}}}}")
    words = ["--run-recovery-id", recovery_id(command.said), "--config", "mended.yaml", "--pytest-mark", "hopeless"]
    command = start(*OTX, "train", *words, "--wait")
    assert command.status() == 1
    assert (run / "metrics.json").exists(), command.said
    assert len(list(ElementTree.parse(run / "junit.xml").iter("failure"))) == 1


def test_a_job_runs_on_after_its_command_until_it_is_cancelled(start, cli, line, run):
    command = start(*OTX, *line(cluster={"env": {"EPOCH_SECONDS": 0.5}}, **ENDLESS))
    assert command.status() == 0, command.said
    name = recovery_id(command.said)
    follower = start(*OTX, "jobs", "logs", name, "--follow")
    follower.until_it_says("Epoch 2 (")
    assert listed(cli)[0]["state"] == "running"
    cli("jobs", "results", name).assert_refused("still running")
    again = start(*OTX, "train", "--run-recovery-id", name)
    assert again.status() == 2
    assert "still running" in again.said

    assert listed(cli, "cancel", name, "--wait")[0]["state"] == "cancelled"
    assert follower.status() == 143, follower.said
    assert last_state(run)["state"]["stop_reason"] == "cancelled"
    until(nothing_runs)


@pytest.mark.parametrize(
    "work", [["--cross-validation", 3], ["--enable-hpo", "--hpo-time-ratio", 4]], ids=["folds", "hpo"]
)
def test_folds_and_trials_fan_out_as_jobs(start, line, run, work):
    cluster = {"env": {"EPOCH_SECONDS": 8}}
    if BACKEND == "slurm":
        cluster["env"]["NEEDS"] = "NODE_TOKEN"
        cluster |= {"pass_env": ["HUB_TOKEN"], "setup": ["export NODE_TOKEN=${HUB_TOKEN}"]}
    words = line(*work, "--num-nodes", 2, "--wait", cluster=cluster, num_iters=5)
    command = start(*OTX, *words, HUB_TOKEN="opensesame")
    assert command.status() == 0, command.said
    assert not [path for path in run.rglob("*") if path.is_file() and b"opensesame" in path.read_bytes()]
    outcomes = [read_json(path)["exit_status"] for path in run.glob("job/attempt-1/part-*/outcome.json")]
    assert 0 in outcomes, command.said
    assert "failed" not in command.said
    until(nothing_runs)


def test_folds_finish_on_a_cluster_that_has_room_for_no_other_job(start, line, run):
    whole = {"nodelist": "node1"} if BACKEND == "slurm" else {"node:127.0.0.3": 1}
    cluster = {"cpus_per_rank": 2, "options" if BACKEND == "slurm" else "resources": whole}
    command = start(*OTX, *line("--cross-validation", 2, "--wait", cluster=cluster))
    assert command.status() == 0, command.said
    assert [read_json(path)["was_cancelled"] for path in run.glob("job/attempt-1/part-*/job.json")] == [True]
    until(nothing_runs)


def test_what_the_cluster_cannot_do_is_refused_before_submission(start, cli, line, run):
    def refused(status, phrase, *flags, cluster=None, **environment):
        command = start(*OTX, *line(*flags, cluster=cluster), **environment)
        assert (command.status(), phrase in command.said, run.exists()) == (status, True, False), command.said

    refused(2, "--num-nodes" if BACKEND == "slurm" else "but the Ray cluster has 2", "--num-nodes", 3)
    if BACKEND == "slurm":
        refused(2, "is not on storage that the nodes share", cluster={"shared_folders": []})
        (run.parent / "down.conf").write_text("ClusterName=down\nSlurmctldHost=localhost\nSlurmctldPort=1\n")
        refused(1, "Slurm does not answer", SLURM_CONF=str(run.parent / "down.conf"))
    else:
        refused(1, "cannot run otx", cluster={"python": "no-such-python"})
    assert listed(cli) == []


@only_ray
def test_data_that_only_the_login_node_sees(start, line, colours):
    words = [word for word in line() if word != colours]
    words.insert(words.index("--train-data-roots") + 1, "/run/private/data")
    private = (
        f'mkdir -p /run/private && mount -t tmpfs tmpfs /run/private && cp -r {colours} /run/private/data && exec "$@"'
    )
    command = start("unshare", "--mount", "sh", "-c", private, "sh", *OTX, *words)
    assert command.status() == 2, command.said
    assert "/run/private/data: the Ray node" in command.said


@only_slurm
def test_the_users_own_srun_with_a_task_for_each_rank(start, colours, run):
    command = start("srun", "--nodes=2", "--ntasks=3", *OTX, *train_words(colours, run))
    assert command.status() == 0, command.said
    assert command.said.count("Epoch 1 (") == 1
    assert "Ranks: 3 on CPU" in (run / "cli_report.log").read_text()
    assert not subprocess.run(["squeue", "--noheader", "--states=running"], capture_output=True).stdout


@only_slurm
def test_the_settings_win_over_sbatchs_variables(start, cli, line):
    site = {"SBATCH_PARTITION": "none", "SBATCH_TIMELIMIT": "600", "SBATCH_JOB_NAME": "other", "SBATCH_EXPORT": "NONE"}
    cluster = {"partition": "main", "pass_env": ["HUB_TOKEN"], "options": {"export": "ALL"}}
    command = start(*OTX, *line("--max-run-duration", "20m", "--wait", cluster=cluster), **site, HUB_TOKEN="sesame")
    assert command.status() == 0, command.said
    (job,) = listed(cli)
    shown = subprocess.check_output(["scontrol", "show", "job", job["handle"]], text=True).split()
    assert {"TimeLimit=00:20:00", f"JobName={job['id']}-1"} <= set(shown)
