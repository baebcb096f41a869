"""Archives in parts, damaged or over the limits, and the cache that they are unpacked into."""

import gzip
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from otx.api.errors import InputError
from otx.data.archives import store_folder, unpack
from otx.data.in_memory import store
from otx.data.loading import check_data
from tests.data.builders import class_folders, summary, tree


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("otx.data.archives.cache_home", lambda: tmp_path / "cache")


def pack(tmp_path, kind="zip", **archives):
    for name, patterns in archives.items():
        shutil.make_archive(str(tmp_path / "in" / name), kind, tree(tmp_path / "source" / name, *patterns.split()))
    return tmp_path / "in"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize(
    ("archives", "expected"),
    [
        ({"p-001": "p/a/{}.jpg p/b/{}.jpg", "p-002": "p/a/x{}.jpg"}, "train 6: a 4, b 2"),
        ({"part1": "a/{}.jpg", "part2": "b/{}.jpg"}, "train 4: a 2, b 2"),
        ({"train-001": "a/{}.jpg", "train-002": "b/{}.jpg", "test": "a/x{}.jpg"}, "train 4: a 2, b 2; test 2: a 2"),
        ({"class_1": "{}.jpg", "class_2": "{}.jpg"}, "train 4: class_1 2, class_2 2"),
    ],
)
def test_parts_are_joined_and_classes_are_not(tmp_path, kind, archives, expected):
    assert summary(check_data(pack(tmp_path, kind, **archives))) == f"CLASSIFICATION {expected}"


@pytest.mark.parametrize(
    ("archives", "words"),
    [
        ({"monday": "a/{}.jpg b/{}.jpg", "friday": "a/x{}.jpg b/x{}.jpg"}, "classes or parts"),
        ({"p_1": "a/{}.jpg b/{}.jpg", "p_2": "c/{}.jpg d/{}.jpg"}, "classes or parts"),
        ({"p-001": "a/{}.jpg", "p-002": "a/{}.jpg"}, "another part holds a different 0.jpg"),
        ({"plain": "{}.jpg"}, "No labelled dataset"),
    ],
)
def test_nothing_is_kept_of_refused_archives(tmp_path, archives, words):
    with pytest.raises(InputError, match=words):
        check_data(pack(tmp_path, **archives))
    assert not any(store_folder().iterdir())


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_tar_is_never_read_in_part(tmp_path, seed):
    source = class_folders(tmp_path / "set", a=10, b=10)
    with tarfile.open(tmp_path / "whole.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(source, "set")
        content_size = tar.offset
    whole = (tmp_path / "whole.tar").read_bytes()
    at = 512 * int(np.random.default_rng(seed).integers(1, (content_size - tarfile.RECORDSIZE) // 512 - 8))
    packed = bytearray(gzip.compress(whole))
    packed[at * len(packed) // len(whole)] ^= 1
    for name, content in {"a.tar": whole[:at], "b.tar": whole[:at].ljust(len(whole), b"\0"), "c.tgz": packed}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            check_data(tmp_path / name)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_grows_too_much_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("otx.data.archives._ALWAYS_ALLOWED_BYTES", 1000)
    (tree(tmp_path / "set", "a/{}.jpg", "b/{}.jpg") / "zeros.bin").write_bytes(bytes(1 << 22))
    with pytest.raises(InputError, match="more than 100 times its size"):
        check_data(shutil.make_archive(str(tmp_path / "big"), kind, tmp_path / "set"))
    assert not any(store_folder().iterdir())


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_files_of_one_name_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for content in "12":
            archive.writestr("a/0.jpg", content)
    with pytest.raises(InputError, match=r"several files named a/0\.jpg"):
        check_data(tmp_path / "a.zip")


def test_the_cache_follows_the_archive_and_keeps_one_version(tmp_path):
    source = class_folders(tmp_path / "set", a=3, b=3)
    for expected in ("a 3, b 3", "a 2, b 4"):
        os.utime(archive := shutil.make_archive(str(tmp_path / "set"), "tar", source), (1, 1))
        assert summary(check_data(archive)).endswith(expected)
        shutil.move(min((source / "a").iterdir()), source / "b/9.png")
    next(store_folder().glob("*/set/b/*")).unlink()
    assert summary(check_data(archive)).endswith("a 2, b 4")
    assert len(list(store_folder().iterdir())) == 1


def test_entries_that_are_long_out_of_use_are_removed(tmp_path):
    folder = pack(tmp_path, old="{}.jpg", new="{}.jpg")
    old, used = unpack(folder / "old.zip"), store((np.zeros((2, 8, 8, 3), np.uint8), ["a", "b"]))
    for seal in store_folder().glob("*/.seal"):
        os.utime(seal, (1, 1))
    check_data(used)
    assert (unpack(folder / "new.zip").exists(), used.exists(), old.exists()) == (True, True, False)
