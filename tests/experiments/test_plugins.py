import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import otx
from otx.api import plugins
from otx.testing.contract import TaskContract
from tests.support import OTX, REPO

PLUGIN = REPO / "examples" / "plugin"


class TestTheExample(TaskContract):
    template = "SmallNet"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def added(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(plugins.VARIABLE, str(PLUGIN))
            patch.setattr(plugins, "_added", [])
            yield


def test_the_example_is_under_a_hundred_lines():
    files = [file for file in PLUGIN.rglob("*") if file.suffix in (".py", ".yaml", ".toml")]
    assert 50 < sum(len(file.read_text().splitlines()) for file in files) < 100


def test_a_run_remembers_its_code_directory_but_a_model_file_does_not(cli, colours, monkeypatch):
    words = ("--train-data-roots", colours, "-o", "run", "params", "--learning_parameters.num_iters", 1)
    assert cli("train", "smallnet", "--extra-code-directory", PLUGIN, *words).status == 0
    monkeypatch.setattr(plugins, "_added", [])
    scoring = ("eval", "--load-weights", "run", "--test-data-roots", colours)
    cli(*scoring).assert_refused("small-net", "--extra-code-directory")
    assert cli(*scoring, "--extra-code-directory", PLUGIN).status == 0
    monkeypatch.setattr(plugins, "_added", [])
    assert cli("train", "--config", "run/config.yaml", "-o", "again").status == 0


def test_an_installed_package_is_found_through_its_entry_point(tmp_path, monkeypatch):
    source = shutil.copytree(PLUGIN, tmp_path / "source")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    listed = json.loads(subprocess.run([*OTX, "find", "--json"], check=True, capture_output=True, cwd=REPO).stdout)
    assert str(tmp_path / "site") in next(each["path"] for each in listed if each["id"] == "small-net")


def test_a_plugin_cannot_take_the_id_of_another_template(cli, tmp_path):
    (tmp_path / "Template.YAML").write_text(Path(otx.find()[0]["path"]).read_text() + "application: mine")
    cli("find", "--extra-code-directory", tmp_path).assert_refused("Template.YAML", "model_template_id of its own")
    cli("find", "--extra-code-directory", "nowhere").assert_refused("nowhere", "not a folder")
