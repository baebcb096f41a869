"""Video datasets, as people save them."""

import codecs

import numpy as np
import pytest

from otx.api.entities.task_type import TaskType
from otx.data.loading import check_data, load_training_data
from otx.runtime.media.images import write_picture
from otx.testing.datasets import write_ava, write_video, write_video_folders


def noise(count, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, 32, 48, 3), np.uint8))


def spans(data, subset="train"):
    names = data.report()["labels"]
    return [
        (item.name, item.source.start, item.source.stop, *(names[label] for label in item.truth.labels))
        for item in data.subsets[subset]
    ]


def test_an_undecodable_video_is_skipped_counted_and_named(tmp_path):
    write_video_folders(tmp_path)
    (tmp_path / "train" / "grün" / "broken.MP4").write_bytes(b"junk")
    (tmp_path / "train" / "grün" / "._1.mp4").write_bytes(b"litter")
    data = check_data(tmp_path)
    assert (data.task, data.format) == (TaskType.ACTION_CLASSIFICATION, "video_folders")
    assert (len(data.subsets["train"]), data.skipped["train"]) == (12, 1)
    assert [(problem.kind, problem.file) for problem in data.problems] == [
        ("unreadable video", "train/grün/broken.MP4")
    ]


@pytest.mark.parametrize(
    "saved", [str.encode, lambda text: codecs.BOM_UTF8 + text.replace(",", ";").replace("\n", "\r\n").encode()]
)
def test_kinetics_rows_name_stretches_or_videos_that_were_cut_to_them(tmp_path, saved):
    write_video(tmp_path / "train" / "long.mp4", noise(40))
    write_video(tmp_path / "train" / "-cut_000100_000102.mp4", noise(16, 1))
    rows = ["label,youtube_id,time_start,time_end", "sit,long,0,2", "run,long,3,4", "run,-cut,100,102"]
    (tmp_path / "train.csv").write_bytes(saved("\n".join([*rows, "sit,gone,0,1", "sit,long,9,10"])))
    data = check_data(tmp_path)
    assert spans(data) == [
        ("train/long.mp4", 0, 16, "sit"),
        ("train/long.mp4", 24, 32, "run"),
        ("train/-cut_000100_000102.mp4", 0, 16, "run"),
    ]
    assert {problem.kind for problem in data.problems} == {"missing video", "stretch outside the video"}


def test_the_clips_of_one_video_stay_on_one_side_of_the_split(tmp_path):
    rows = ["label,youtube_id,time_start,time_end"]
    for number in range(6):
        write_video(tmp_path / f"{number}.mp4", noise(24, number))
        rows += [f"{'ab'[second % 2]},{number},{second},{second + 1}" for second in range(3)]
    (tmp_path / "all.csv").write_text("\n".join(rows))
    train, val = ({item.name for item in items} for items in load_training_data(tmp_path).subsets.values())
    assert len(train | val) == 6 and val and not train & val


def write_cvat_video(folder, contents, seed):
    images = ""
    for number, (pixels, content) in enumerate(zip(noise(len(contents), seed), contents, strict=True), 8):
        write_picture(folder / "images" / f"{number}.png", pixels)
        images += f'<image id="{number}" name="{number}.png" width="48" height="32">{content}</image>'
    meta = "<meta><task><mode>interpolation</mode></task></meta>"
    (folder / "annotations.xml").write_text(f"<annotations>{meta}{images}</annotations>")


def test_cvat_frames_with_one_label_in_a_row_are_a_clip(tmp_path):
    sit, run, empty = (f'<tag label="{name}"/>' for name in ("sit", "run", "EmptyFrame"))
    write_cvat_video(tmp_path / "one", [sit, sit, sit, empty, run, run], 0)
    write_cvat_video(tmp_path / "two", [run, "", ""], 1)
    data = check_data(tmp_path)
    assert (data.task, data.format, data.problems) == (TaskType.ACTION_CLASSIFICATION, "cvat_frames", [])
    assert spans(data) == [("one", 0, 3, "sit"), ("one", 4, 6, "run"), ("two", 0, 3, "run")]
    assert np.array_equal(data.subsets["train"][0].source.frames(range(3)), noise(6)[:3])  # 8, 9, 10 and not 10, 8, 9


def test_cvat_boxes_make_key_frames_and_empty_frames_are_context(tmp_path):
    box, empty = (f'<box label="{name}" xtl="2" ytl="3" xbr="20" ybr="30"/>' for name in ("sit", "EmptyFrame"))
    write_cvat_video(tmp_path / "one", [empty, box, ""], 0)
    write_cvat_video(tmp_path / "two", [box], 1)
    data = check_data(tmp_path)
    assert (data.task, data.report()["labels"]) == (TaskType.ACTION_DETECTION, ["sit"])
    assert [(item.name, item.frame, len(item.truth)) for item in data.subsets["train"]] == [
        ("one", 1, 1),
        ("one", 2, 0),
        ("two", 0, 1),
    ]


def test_ava_times_are_seconds_and_boxes_are_fractions(tmp_path):
    write_ava(tmp_path)
    rows = ["train_0,0900,0.25,0.5,0.5,1,1,0", "train_0,0901,0.25,0.5,0.5,1,1,0", "train_0,0901,0.25,0.5,0.5,1,2,0"]
    (tmp_path / "ava_train.csv").write_text("\n".join(["video,time,x1,y1,x2,y2,action,person", *rows, "train_1,1"]))
    data = check_data(tmp_path)
    assert (data.task, data.format) == (TaskType.ACTION_DETECTION, "ava")
    assert [(item.frame, item.truth.labels.tolist()) for item in data.subsets["train"]] == [
        (0, [0]),
        (8, [0, 1]),
        (8, []),
    ]
    assert data.subsets["train"][0].truth.boxes.tolist() == [[24, 32, 48, 64]]


@pytest.mark.parametrize(
    ("row", "kind"), [("gone,1,0,0,1,1,1,0", "missing video"), ("val_0,1,0,0,1,1,7,0", "malformed annotation")]
)
def test_a_faulty_ava_row_is_an_error(tmp_path, row, kind):
    write_ava(tmp_path)
    with (tmp_path / "ava_val.csv").open("a") as file:
        file.write(row)
    assert [(p.severity, p.kind, p.file) for p in check_data(tmp_path).problems] == [("error", kind, "ava_val.csv")]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", ",\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: text.replace("0.25", "2.5E-01").replace(",2,", ",2.0,"),
    ],
    ids=["cr", "trailing separator", "decimal comma", "other spellings of numbers"],
)
def test_ava_rows_are_the_same_however_a_spreadsheet_saved_them(tmp_path, saved):
    write_video(tmp_path / "videos" / "a.mp4", noise(16))
    (tmp_path / "train.csv").write_bytes(saved("a,1,0.25,0.5,0.5,1,2,0\n").encode())
    data = check_data(tmp_path)
    (item,) = data.subsets["train"]
    assert (data.report()["labels"], item.frame, item.truth.boxes.tolist()) == (["2"], 8, [[12, 16, 24, 32]])
