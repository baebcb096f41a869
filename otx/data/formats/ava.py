"""AVA: CSV rows of a video, a time, a box and an action, with the videos as files or as folders of frames."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import csv_delimiter, label_name, mentions, read_lines, read_text
from otx.data.files import files_in, files_under, find_subfolder, folders_in, subset_in
from otx.data.records import Contents, Format, Kind, Part, Sample, Shape
from otx.data.videos import frame_files, open_videos
from otx.runtime.inputs import VIDEO_SUFFIXES, fold_name
from otx.runtime.media.video import Clip, Video, VideoSource

_ROW = r'(^|[\r\n])[^,;\t\r\n]+(?P<gap>[,;\t])( *"?-?[\d.,]+(e[-+]?\d+)?"? *(?P=gap)){5} *"?\d'
_FRAME_FOLDERS = ("frames", "rawframes")
# AVA labels minutes 15 to 30 of each film. Its usual tools cut that part out, and write 30 frames a second.
_CUT_START, _CUT_RATE = 900, 30

Rows = dict[float, list[Shape]]  # by time


def find(folder: Path, kind: Kind | None) -> list[Part]:
    if kind is None and not (find_subfolder(folder, *_FRAME_FOLDERS, "videos") or files_in(folder, VIDEO_SUFFIXES)):
        return []
    files = [file for top in (folder, find_subfolder(folder, "annotations")) for file in files_in(top, {".csv"})]
    task = TaskType.ACTION_DETECTION
    return [Part(f, subset_in(f.stem), partial(_read, folder, f), task) for f in files if mentions(f, _ROW)]


def _read(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    lists = [*files_in(file.parent, {".pbtxt"}), *files_in(folder, {".pbtxt"})]
    names = _read_action_names(min(lists, key=lambda found: len(found.name))) if lists else {}
    videos: dict[str, Rows] = defaultdict(lambda: defaultdict(list))
    lines = [(number, line) for number, line in read_lines(file) if not line.lower().startswith("sep=")]
    delimiter = csv_delimiter([line for _, line in lines])
    for position, (number, line) in enumerate(lines):
        video, *cells = (cell.strip(' "').replace(",", ".") for cell in next(csv.reader([line], delimiter=delimiter)))
        if not (video or any(cells)) or (not position and re.match("[a-z]", "".join(cells[:1]), re.IGNORECASE)):
            continue  # an empty row, or a header
        with findings.parsing(file, f"Line {number}"):
            time, *others = (float(cell) for cell in (cells[:6] if any(cells[1:]) else cells[:1]))
            if not math.isfinite(time + sum(others)):
                raise Malformed("it has a value that is not a number")
            shapes = videos[video][time]
            if others:  # a time alone is a frame in which nobody acts
                if names and others[4] not in names:
                    raise Malformed(f"the action list has no id {cells[5]}")
                shapes.append(Shape(names.get(int(others[4]), f"{others[4]:g}"), others[:4]))
    return Contents(_read_samples(folder, file, videos, findings), list(names.values()))


def _read_action_names(file: Path) -> dict[int, str]:
    names = {}
    for block in re.findall(r"\{([^{}]*)\}", read_text(file)):
        name, number = re.search(r"""name\s*:\s*(["'])(.*?)\1""", block), re.search(r"(?:\b|_)id\s*:\s*(\d+)", block)
        names[int(number[1]) if number else 0] = label_name(name and name[2])
    return dict(sorted(names.items()))


def _read_samples(folder: Path, file: Path, videos: dict[str, Rows], findings: Findings) -> Iterator[Sample]:
    places = {fold_name(video.stem): video for video in files_under(folder, VIDEO_SUFFIXES)}
    places |= {fold_name(sub.name): sub for sub in folders_in(find_subfolder(folder, *_FRAME_FOLDERS))}
    for name in [name for name in videos if fold_name(name) not in places]:
        findings.error(file, "missing video", f"There is neither a video '{name}' nor frames/{name}. Add one of them.")
    found = {places[fold_name(name)]: rows for name, rows in videos.items() if fold_name(name) in places}
    corners = [value for rows in found.values() for shapes in rows.values() for s in shapes for value in s.box or ()]
    fractional = max(corners, default=0) <= 1.5
    for place, video_source in open_videos(found, findings):
        keys = _find_key_frames(place, video_source, sorted(found[place]))
        for time, shapes in sorted(found[place].items()):
            if time in keys:
                clip = Clip(video_source, 0, video_source.length, keys[time])
                yield Sample(place, file, shapes=shapes, fractional=fractional, clip=clip)
            else:
                findings.warn(file, "time outside the video", f"{place.name} has no frame at {time:g}; left out.")


def _find_key_frames(place: Path, video_source: VideoSource, times: list[float]) -> dict[float, int]:
    """The frame at each time that has one: in seconds, or by number in a folder that is not AVA's usual cut."""
    length, is_late = video_source.length, times[0] >= _CUT_START
    if isinstance(video_source, Video):
        start = _CUT_START if is_late and video_source.position_at(times[-1]) > length else 0
        keys = {time: video_source.position_at(time - start) for time in times}
    elif is_late and length > max(_CUT_START / 2, times[-1] - _CUT_START) * _CUT_RATE:
        keys = {time: round((time - _CUT_START) * _CUT_RATE) for time in times}
    else:
        digits = [re.findall(r"\d+", file.stem) for file in frame_files(place)]
        keys = {float(found[-1]): position for position, found in enumerate(digits) if found}
    return {time: key for time, key in keys.items() if 0 <= key < length}


FORMAT = Format("ava", frozenset({Kind.CLIP_BOXES}), find)
