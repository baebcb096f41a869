"""The project as a user installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import otx
from tests.support import REPO, as_words, quick, read_json


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_wheel_built_from_a_git_url_runs_the_main_job(colours, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in ("otx", "templates"):
        shutil.copytree(REPO / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPO / file, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *words], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", target, f"git+{source.as_uri()}"], check=True)

    def installed_otx(*words):
        environment = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output([target / "bin" / "otx", *words], cwd=tmp_path, env=environment)

    listed = json.loads(installed_otx("find", "--json"))
    assert [entry["id"] for entry in listed] == [entry["id"] for entry in otx.find()]
    assert all(entry["path"].startswith(str(target)) for entry in listed)
    installed_otx("quickstart", colours, "--template", "ConvNeXt-Atto", *as_words(quick()))
    assert read_json(tmp_path / "otx-quickstart/eval-int8/performance.json")["Accuracy"] == 1
