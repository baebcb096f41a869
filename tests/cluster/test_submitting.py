"""What happens before a job reaches any cluster."""

import json
import shlex
import socket
import sys
from pathlib import Path

import pytest

import otx
from otx.api.errors import InputError
from otx.cluster import code_copy
from otx.experiments.run.submission import SlurmSettings, Submission
from tests.cluster.commands import train_words
from tests.cluster.plugin import write_plugin
from tests.support import python, quick


@pytest.fixture
def submit(cli, colours, tmp_path):
    def submit(backend, settings, *flags):
        (tmp_path / "cluster.yaml").write_bytes(settings.encode())
        outcome = cli(*train_words(colours, tmp_path / "run", "--submit", backend, "--config", "cluster.yaml", *flags))
        assert sorted(path.name for path in tmp_path.iterdir() if path.name != "code") == ["cluster.yaml"]
        return outcome

    return submit


def test_a_dry_run_prints_the_batch_script_on_a_machine_without_slurm_or_gpus(submit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HUB_TOKEN", "a-secret-value")
    settings = '\ufeffslurm:\r\n  partition: gpu\r\n  cpus_per_rank: "4"\r\n  num_nodes: 8\r\n  pass_env: HUB_TOKEN\r\n'
    settings += "  env: {WORDS: a $(b)}\r\n  options: {exclusive: true, mail-type: END}\r\n"
    flags = "--num-nodes", 2, "--gpus", "2,3", "--max-run-duration", "1h30s", "--tag", "a b", "--dry-run"
    outcome = submit("SLURM", settings, *flags)
    assert outcome.status == 0, outcome.err
    options = {shlex.split(line)[1] for line in outcome.out.splitlines() if line.startswith("#SBATCH")}
    wanted = "partition=gpu", "nodes=2", "gpus-per-node=2", "cpus-per-task=8", "time=61", "comment=a b", "exclusive"
    assert {f"--{each}" for each in (*wanted, "mail-type=END")} <= options
    assert "export WORDS='a $(b)'" in outcome.out
    assert "# gpus: 0,1" in outcome.out
    assert "a-secret-value" not in outcome.out


def test_a_gpu_gets_cores_to_feed_it(submit):
    assert "--cpus-per-task=8" in submit("slurm", "slurm: {}", "--gpus", "0,1", "--dry-run").out
    assert "--cpus-per-task=2" in submit("slurm", "slurm: {}", "--processes", 2, "--dry-run").out


def test_a_dry_run_from_python_prints_nothing_itself(colours, tmp_path, capsys):
    lines = []
    options = {"submit": "slurm", "dry_run": True, "job_output": lines.append}
    run = otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / "run", params=quick(), **options)
    assert (run.state, lines[0], capsys.readouterr().out) == ("not submitted", "#!/bin/bash", "")
    assert not any("--time" in line for line in lines)  # the partition's limit, and not submitit's five minutes


def test_a_hosts_log_stays_open_when_the_slurm_client_loads(tmp_path):
    code = """
import logging, sys
from otx.cluster.slurm import _import_submitit

logging.basicConfig(filename=sys.argv[1], filemode="w", format="%(message)s")
_import_submitit()
logging.warning("still open")
"""
    python(code, tmp_path / "host.log")
    assert (tmp_path / "host.log").read_text() == "still open\n"


@pytest.mark.parametrize(
    ("settings", "flags", "phrases"),
    [
        ("slurm: {partiton: a}", [], ["cluster.yaml", "slurm has the unknown key 'partiton'", "'partition'"]),
        ("slurm: gpu", [], ["cluster.yaml", "slurm must hold names"]),
        ("slurm: {num_nodes: 1.5}", [], ["cluster.yaml", "slurm.num_nodes", "whole number"]),
        ('slurm: {partition: "a\\nrm x"}', [], ["slurm.partition", "one line"]),
        ("slurm: {env: {A;B: 1}}", [], ["slurm.env", "A;B"]),
        ("slurm: {env: {HF_TOKEN: abc}}", [], ["HF_TOKEN", "pass_env"]),
        ("slurm: {options: {time: 5}}", [], ["slurm.options cannot set time"]),
        ("", ["--num-nodes", 0], ["--num-nodes must be"]),
        ("", ["--max-run-duration", "long"], ["--max-run-duration", "1h30m"]),
        ("", ["--world-size", 2], ["--num-nodes"]),
        ("", ["--pytest-mark", "gpu"], ["--extra-code-directory"]),
        ("", ["--val-data-roots", "nowhere"], ["nowhere"]),
    ],
)
def test_bad_settings(submit, settings, flags, phrases):
    submit("slurm", settings, "--dry-run", *flags).assert_refused(*phrases)


def test_flags_without_their_job(cli, colours):
    cli("train", "--train-data-roots", colours, "--wait").assert_refused("--wait needs --submit")
    cli("train", "--submit", "slrum").assert_refused("'slurm'")
    cli("train", "--run-recovery-id", "otx-1").assert_refused("no job 'otx-1'")
    cli("jobs", "cancel").assert_refused("Name the job")
    cli("jobs", "stauts", "x").assert_refused("'status'")
    assert json.loads(cli("jobs", "--json").out) == []


def test_a_mark_that_no_test_has(submit, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "test_it.py").write_text("def test_unmarked(): assert 1")
    submit("slurm", "", "--extra-code-directory", "code", "--pytest-mark", "gpu").assert_refused("has no test", "gpu")


@pytest.mark.parametrize(("backend", "module"), [("slurm", "submitit"), ("ray", "ray.job_submission")])
def test_a_missing_extra(submit, monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    submit(backend, "").assert_refused(f'pip install ".[{backend}]"')


def test_a_machine_without_slurm(submit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    submit("slurm", "").assert_refused("login node")


def test_a_ray_cluster_that_is_down(submit, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        outcome = submit("ray", f"ray: {{address: '{address}'}}")
        assert (outcome.status, f"Ray at http://{address} does not answer" in outcome.err) == (1, True)
        monkeypatch.setenv("RAY_ADDRESS", f"http://{address}/other")
        submit("ray", f"ray: {{address: '{address}'}}").assert_refused("Unset RAY_ADDRESS")


def test_only_code_travels(tmp_path, monkeypatch):
    kept = ["a.py", "nets/b.py", "nets/template.yaml"]
    left = [".env", ".git/HEAD", "nets/__pycache__/b.pyc", "env/pyvenv.cfg", "old/checkpoints/last.pth", "data/0.png"]
    for name in (*kept, *left):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("four")
    (tmp_path / "nets" / "loop").symlink_to(tmp_path)
    files = code_copy.list_code_files(tmp_path, [str(tmp_path / "data")])
    assert sorted(path.relative_to(tmp_path).as_posix() for path in files) == kept
    monkeypatch.setattr(code_copy, "MOST_BYTES", 11)
    with pytest.raises(InputError, match="Move data"):
        code_copy.list_code_files(tmp_path, [])


def test_records_are_found_by_id_or_folder_and_faults_in_them_are_named(cli, tmp_path):
    for attempt in (9, 10):
        job = Submission("otx-1", "slurm", SlurmSettings(qos="é"), str(tmp_path / "run"), {}, attempt)
        job.save()
    job.register()
    assert Submission.find("otx-1") == Submission.find(tmp_path / "run") == job
    record = job.folder / "job.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 99'))
    cli("jobs", "status", "otx-1").assert_refused(record, "99")
    record.write_text("{")
    cli("jobs", "status", "otx-1").assert_refused(record, "damaged")
    (tmp_path / "run").rename(tmp_path / "moved")
    cli("jobs", "status", "otx-1").assert_refused("no longer in")


@pytest.mark.parametrize("name", ["job", "job/notes.txt", "job/code/mine.py", "junit.xml"])
def test_a_users_own_file_in_the_output_is_never_replaced(cli, colours, idle_slurm, tmp_path, name):
    (own := tmp_path / "run" / name).parent.mkdir(parents=True)
    own.write_text("mine")
    tests = "--extra-code-directory", write_plugin(tmp_path / "code"), "--pytest-mark", "hopeless"
    outcome = cli(*train_words(colours, "run", "--submit", "slurm", "--force", *tests))
    outcome.assert_refused(Path("run", name), "Choose another output")
    assert own.read_text() == "mine"


def test_a_new_run_removes_only_what_earlier_jobs_wrote(cli, colours, idle_slurm, tmp_path):
    def submit(*flags):
        outcome = cli(*train_words(colours, "run", "--submit", "slurm", "--force", *flags))
        assert outcome.status == 0, outcome.err
        return sorted(path.name for path in Path("run/job").iterdir())

    assert submit("--extra-code-directory", write_plugin(tmp_path / "code")) == ["attempt-1", "code"]
    assert cli("train", "--run-recovery-id", "run").status == 0
    Path("run/job/notes.txt").write_text("mine")
    Path("run/junit.xml").write_text("mine")
    assert submit("--extra-code-directory", "run/job/code") == ["attempt-1", "code", "notes.txt"]
    assert submit() == ["attempt-1", "notes.txt"]
    assert Path("run/junit.xml").read_text() == "mine"
    assert otx.jobs("status", "run")[0].junit is None
