import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.api.errors import InputError
from otx.data.digests import with_digests
from otx.data.loading import load_training_data, read_training_data
from otx.data.splitting.splits import SplitOptions, split_data, split_items
from otx.runtime.items import Annotations, Item
from otx.runtime.media.images import ArraySource, write_picture
from otx.runtime.seen_images import SeenImages, image_ids

quick = settings(derandomize=True, deadline=None, max_examples=60)
ROWS = st.lists(st.tuples(st.integers(0, 40), st.sets(st.integers(0, 4), max_size=3)), max_size=50)


def items_of(rows):
    return with_digests(
        Item(ArraySource(np.full((1, 1, 3), shade, np.uint16)), "", 1, 1, Annotations(np.array(sorted(labels), int)))
        for shade, labels in rows
    )


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return cv2.resize(coarse, (84, 48), interpolation=cv2.INTER_CUBIC)


def write(root, names):
    for number, name in enumerate(names):
        write_picture(root / name, scene(number))
    return root


def sides(data, key):
    return [{key(Path(item.name)) for item in data.subsets[name]} for name in ("train", "val")]


@quick
@given(ROWS, st.integers(0, 99), st.sampled_from([0, 0.3]))
def test_a_split_parts_no_copies_loses_nothing_and_trains_every_class(rows, seed, test_fraction):
    items = items_of(rows)
    subsets = split_items(items, [], SplitOptions(seed, test_fraction=test_fraction))
    assert sorted(id(item) for own in subsets.values() for item in own) == sorted(map(id, items))
    assert sum(len(image_ids(own)) for own in subsets.values()) == len(image_ids(items))
    trained = {label for item in subsets["train"] for label in item.truth.labels}
    assert trained == {label for _, labels in rows for label in labels}


@quick
@given(ROWS, ROWS, st.integers(0, 99), st.integers(0, 99))
def test_a_models_images_keep_their_roles_whatever_is_added(rows, more, seed, other_seed):
    before = split_items(items_of(rows), [], SplitOptions(seed, test_fraction=0.2))
    seen = SeenImages().extended(*before.values())
    after = split_items(items_of(more + rows), [], SplitOptions(other_seed, seen))
    for name, own in before.items():
        assert image_ids(own) <= image_ids(after[name])


@pytest.mark.parametrize("seed", range(5))
def test_added_images_move_no_others(seed):
    rows = [(number, {number % 3}) for number in range(192)]
    before, after = (split_items(items_of(own), [], SplitOptions(seed)) for own in (rows[:180], rows))
    assert image_ids(before["val"]) <= image_ids(after["val"])
    assert image_ids(before["train"]) <= image_ids(after["train"])
    assert 24 <= len(before["val"]) <= 48


def test_the_split_follows_the_seed_and_gives_each_class_a_share(tmp_path):
    write(
        tmp_path,
        [f"{name}/{number}.png" for name, count in {"a": 20, "b": 3, "c": 1}.items() for number in range(count)],
    )
    first, again, other = (load_training_data(tmp_path, seed=seed) for seed in (0, 0, 1))
    for data in (first, other):
        assert 2 <= data.counts("val")["a"] <= 8
        assert (data.counts("val")["b"], data.counts("val")["c"]) == (1, 0)
        assert [problem.kind for problem in data.problems] == ["class not measured"]
    assert sides(first, str) == sides(again, str) != sides(other, str)


def test_a_set_too_small_to_split_has_no_validation(tmp_path):
    data = load_training_data(write(tmp_path, ["a/0.png", "b/0.png"]))
    assert (len(data.subsets["train"]), data.subsets["val"]) == (2, [])


@pytest.mark.parametrize(
    ("name", "group_by"),
    [
        ("p{group}_jpg.rf.{copy:032x}.png", None),
        ("film{group}_frame_{copy:04d}.png", None),
        ("film{group}_mp4-{copy}_jpg.rf.{copy:032x}.png", None),
        ("patient{group}-{copy}.png", r"patient(\d+)"),
    ],
)
def test_images_whose_names_show_one_source_stay_together(tmp_path, name, group_by):
    names = {
        f"{'ab'[group % 2]}/{name.format(group=group, copy=4 * group + copy)}": group
        for group in range(16)
        for copy in range(4)
    }
    data = split_data(read_training_data(write(tmp_path, names)), SplitOptions(group_by=group_by))
    train, val = sides(data, lambda path: names[path.as_posix()])
    assert val and not train & val


def test_numbered_images_that_look_alike_are_frames(tmp_path):
    for number in range(96):
        write_picture(tmp_path / "ab"[number // 48] / f"IMG_{number}.png", scene(number // 6)[:, number % 6 :][:, :64])
    train, val = sides(load_training_data(tmp_path), lambda path: int(path.stem[4:]) // 6)
    assert val and not train & val


def test_a_class_of_one_video_validates_on_its_end(tmp_path):
    write(tmp_path, [f"{name}/frame_{number}.png" for name in "ab" for number in range(30)])
    assert sides(load_training_data(tmp_path), lambda path: int(path.stem[6:]))[1] == set(range(24, 30))


def test_an_image_in_both_subsets_leaves_training_unless_its_class_would_go(tmp_path):
    write(tmp_path, ["train/a/0.png", "train/a/1.png", "train/b/0.png", "val/a/0.png", "val/b/0.png"])
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "val/a/copy.png")
    shutil.copy(tmp_path / "train/b/0.png", tmp_path / "val/b/copy.png")
    train, val = sides(load_training_data(tmp_path), lambda path: "/".join(path.parts[1:]))
    assert (train, val) == ({"a/0.png", "b/0.png"}, {"a/0.png", "a/copy.png", "b/0.png"})


def test_one_folder_given_as_both_is_split(tmp_path, caplog):
    write(tmp_path, [f"{name}/{number}.png" for name in "ab" for number in range(10)])
    both = load_training_data(tmp_path, tmp_path)
    assert sides(both, str) == sides(load_training_data(tmp_path), str)
    assert (both.problems, "so the images are split" in caplog.text) == ([], True)


def test_learned_images_never_validate(tmp_path):
    write(tmp_path, [f"{subset}/{name}/{n}.png" for subset in ("train", "val") for name in "ab" for n in range(3)])
    data = read_training_data(tmp_path)
    seen = SeenImages().extended([*data.subsets["train"], data.subsets["val"][0]])
    split = split_data(data, SplitOptions(seen=seen))
    assert (SeenImages().extended(split.subsets["train"]).learned, len(split.subsets["val"])) == (seen.learned, 5)
    with pytest.raises(InputError, match="--val-data-roots"):
        split_data(read_training_data(tmp_path / "train"), SplitOptions(seen=seen))
