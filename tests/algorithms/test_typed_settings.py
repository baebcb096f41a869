"""mypy knows each family's parameters."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import REPO

GROUPS = "model|learning_parameters|augmentation|algo_backend|postprocessing|tiling_parameters"
USE = re.compile(rf"(?<!spec\.)\b(settings\.(?:{GROUPS}))\b")  # a stored model's class is known only once it is open
BASES = ["api/parameters.py", "runtime/pipeline.py", "training/learner.py", "training/parameters.py"]


def test_a_misspelt_parameter_is_caught_wherever_a_family_reads_one(tmp_path):
    pytest.importorskip("mypy")
    root = shutil.copytree(REPO / "otx", tmp_path / "otx", ignore=shutil.ignore_patterns("__pycache__"))
    families = {file.parent for file in root.glob("algorithms/*/task.py")}
    sources, misspelt = [file for folder in families for file in folder.glob("*.py")], set()
    for file in sources:
        text = USE.sub(r"\1.misspelt", file.read_text(encoding="utf-8"))
        file.write_text(text, encoding="utf-8")
        lines = enumerate(text.splitlines(), 1)
        misspelt |= {(file.relative_to(tmp_path).as_posix(), str(n)) for n, line in lines if ".misspelt" in line}
    assert {name.split("/")[2] for name, _ in misspelt} == {folder.name for folder in families}

    # Other modules and libraries are left unread, which takes seconds in place of a minute.
    files = [*sources, *root.glob("algorithms/*.py"), *(root / name for name in BASES)]
    flags = ["--follow-imports=skip", "--no-site-packages", "--ignore-missing-imports", "--no-incremental"]
    done = subprocess.run([sys.executable, "-m", "mypy", *flags, *files], cwd=tmp_path, capture_output=True, text=True)
    caught = re.findall(r'^(.+):(\d+): error: .* has no attribute "misspelt"', done.stdout.replace("\\", "/"), re.M)
    assert misspelt - set(caught) == set()
