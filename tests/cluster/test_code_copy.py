"""What travels with a job of the extra code directory."""

import shutil
import subprocess

import pytest

from otx.api.errors import InputError
from otx.cluster.code_copy import list_code_files
from tests.cluster.commands import train_words
from tests.cluster.plugin import write_plugin

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def travelling(folder, *left_out):
    return sorted(path.relative_to(folder).as_posix() for path in list_code_files(folder, left_out))


@pytest.mark.parametrize("is_repository", [False, True])
def test_ignored_files_stay(tmp_path, is_repository):
    rules = {".gitignore": "\ufeff*.key\r\n/private/\r\nkeep/\r\n", "nets/.gitignore": "!keep/\n!public.key\nlocal.py"}
    kept = [":odd name.py", "local.py", "nets/keep/a.py", "nets/private/b.py", "nets/public.key"]
    left = ["é.key", "private/a.py", "keep/a.py", "nets/local.py", "nets/keep/deep.key"]
    write(tmp_path, rules | dict.fromkeys([*kept, *left], ""))
    if is_repository:
        subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert travelling(tmp_path) == kept


def test_the_repository_around_the_folder_counts_unless_it_ignores_all_of_it(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    write(tmp_path, {".gitignore": "*.key\n/scratch/", ".git/info/exclude": "mine.txt"})
    assert travelling(write(tmp_path / "code", {"a.py": "", "a.key": "", "mine.txt": ""})) == ["a.py"]
    assert travelling(write(tmp_path / "scratch/code", {"a.py": "", "b.py": "", ".gitignore": "b.py"})) == ["a.py"]


def test_without_git_a_gitignore_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert travelling(write(tmp_path, {"nets/a.py": ""})) == ["nets/a.py"]
    with pytest.raises(InputError, match=r"nets/\.gitignore.*Install git"):
        travelling(write(tmp_path, {"nets/.gitignore": "a.py"}))


@pytest.mark.parametrize("target", ["../outside", "../outside/id.txt", "..", "a.key", ".env", "nowhere", "link"])
def test_a_link_to_what_does_not_travel_is_refused_until_it_is_ignored(tmp_path, target):
    write(tmp_path / "outside", {"id.txt": ""})
    code = write(tmp_path / "code", {"a.py": "", "a.key": "", ".env": "", ".gitignore": "*.key"})
    (code / "link").symlink_to(target)
    with pytest.raises(InputError, match=r"code/link: is a link to .*\.gitignore"):
        travelling(code)
    assert travelling(write(code, {".gitignore": "*.key\nlink"})) == ["a.py"]


def test_links_within_the_folder_travel_as_copies_and_one_to_the_data_stays(tmp_path):
    code = write(tmp_path / "code", {"a/net.py": "", "a/own.txt": "", ".gitignore": "/a/own.txt"})
    write(tmp_path / "photos", {"0.png": ""})
    for name, target in {"b.py": "a/net.py", "z/same": "../a", "data": "../photos", "../alias": "code"}.items():
        (code / name).parent.mkdir(exist_ok=True)
        (code / name).symlink_to(target)
    assert travelling(tmp_path / "alias", str(tmp_path / "photos")) == ["a/net.py", "b.py", "z/same/net.py"]


@pytest.mark.parametrize("name", ["template.yaml", "hooks.py"])
def test_an_ignored_file_that_the_job_needs_is_refused(cli, colours, tmp_path, name):
    code = write(write_plugin(tmp_path / "code"), {"hooks.py": "def deploy(run): pass", ".gitignore": name})
    flags = "--submit", "slurm", "--dry-run", "--extra-code-directory", code
    words = train_words(colours, "run", *flags, "--deployment-hook", "code/hooks.py:deploy", template="travelling")
    cli(*words).assert_refused(name, "is needed by the job")
