"""Datasets of videos, as files or as folders of frames: class folders, CVAT exports, AVA and Kinetics."""

import csv
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from otx.api.entities.task_type import TaskType
from otx.api.utils.image_files import UnreadableImage, verify_image
from otx.data import documents, files
from otx.data.checks.problems import UNREADABLE_VIDEO, Findings, Malformed
from otx.data.digests import file_digest
from otx.data.documents import label_name, mentions, read_json, read_lines, read_table, read_text
from otx.data.files import files_in, files_under, find_child, find_subfolder, folders_in, subset_in, subset_named
from otx.data.formats import cvat
from otx.data.records import CLIP_KINDS, Contents, Format, Kind, Part, Sample, Shape
from otx.runtime.inputs import VIDEO_SUFFIXES, fold_name
from otx.runtime.machine import map_ahead, usable_cpus
from otx.runtime.media.images import FileSource
from otx.runtime.media.video import Clip, FrameSequence, Video, VideoSource, sort_frames

_EMPTY_FRAME = "EmptyFrame"  # OTX 1.6's label for a frame that only serves as context
_EXPORT = "annotations.xml"
_AVA_ROW = r'(^|[\r\n])[^,;\t\r\n]+(?P<gap>[,;\t])( *"?-?[\d.,]+(e[-+]?\d+)?"? *(?P=gap)){5} *"?\d'
_FRAME_FOLDERS = ("frames", "rawframes")
# AVA labels minutes 15 to 30 of each film. Its usual tools cut that part out, and write 30 frames a second.
_CUT_START, _CUT_RATE = 900, 30
_SLACK_SECONDS = 0.5  # how much longer than its stretch a video that was cut to it may be
_CUT_SUFFIX = r"_\d{6}_\d{6}$"  # the usual downloaders append the stretch's seconds to the id

Rows = dict[float, list[Shape]]  # by time


def _list_frames(folder: Path) -> list[Path]:
    return sort_frames(files_in(folder))


def _open_videos(paths: Collection[Path], findings: Findings) -> Iterator[tuple[Path, VideoSource]]:
    """Each video file or folder of frames with its footage. One that cannot be read is reported and left out."""
    for path, opened in zip(paths, map_ahead(_open, paths, usable_cpus()), strict=True):
        findings.use(path, *files_in(path))
        if isinstance(opened, str):
            findings.warn(path, UNREADABLE_VIDEO, f"It cannot be read ({opened}); left out.")
            continue
        if isinstance(opened, Video) and opened.damage:
            findings.warn(path, "damaged video", opened.damage)
        yield path, opened


def _open(path: Path) -> VideoSource | str:
    """The footage, or the reason why there is none."""
    try:
        return _open_sequence(path) if path.is_dir() else Video.open(path)
    except UnreadableImage as failure:
        return failure.cause if failure.path == path else f"{Path(failure.path).name}: {failure.cause}"


def _open_sequence(folder: Path) -> FrameSequence:
    frames = _list_frames(folder)
    if not frames:
        raise UnreadableImage(folder, "it holds no frames")
    sizes = [verify_image(file).upright_size for file in frames]
    for file, size in zip(frames, sizes, strict=True):
        if size != sizes[0]:
            raise UnreadableImage(file, f"it is {size[1]} x {size[0]}, unlike the first frame")
    digest = hashlib.sha256(b"".join(map(file_digest, frames))).digest()
    return FrameSequence.of([FileSource(file) for file in frames], *sizes[0], digest)


def _find_classes(folder: Path, kind: Kind | None) -> list[Part]:
    classes = (sub for sub in folders_in(folder) if not subset_named(sub.name) and sub.name.lower() != "videos")
    if not any(files_in(sub, VIDEO_SUFFIXES) for sub in classes):
        return []
    return [Part(folder, None, partial(_read_classes, folder), TaskType.ACTION_CLASSIFICATION)]


def _read_classes(folder: Path, findings: Findings, task: TaskType | None) -> Contents:
    samples = []
    for class_folder in folders_in(folder):
        videos, name = list(files_under(class_folder, VIDEO_SUFFIXES)), label_name(class_folder.name)
        if not videos:
            findings.warn(class_folder, "empty class folder", "It holds no video.")
        for path, video in _open_videos(videos, findings):
            samples.append(Sample(path, path, tags=[name], clip=Clip.spanning(video)))
    return Contents(samples)


def _find_exports(folder: Path, kind: Kind | None) -> list[Part]:
    """The action layout of OTX 1.6: a CVAT export, with its frames as images, for each video."""
    exports = [file for sub in folders_in(folder) if not subset_named(sub.name) and (file := find_child(sub, _EXPORT))]
    if kind is None:  # leave a single export, and exports of still images, to the cvat format
        exports = exports if len(exports) > 1 and mentions(exports[0], r"<track\s|<mode>interpolation") else []
    elif not exports and (own := find_child(folder, _EXPORT)):
        exports = [own]
    has_boxes = any(mentions(file, r"<box\s") for file in exports[:5])
    task = TaskType.ACTION_DETECTION if has_boxes else TaskType.ACTION_CLASSIFICATION
    return [Part(folder, None, partial(_read_exports, exports), task)] if exports else []


def _read_exports(exports: list[Path], findings: Findings, task: TaskType | None) -> Contents:
    findings.use(*exports)
    by_frames = {find_subfolder(file.parent, *files.IMAGE_FOLDERS) or file.parent: file for file in exports}
    make_clips, samples = _cut_key_frames if task is TaskType.ACTION_DETECTION else _join_runs, list[Sample]()
    for folder, video_source in _open_videos(by_frames, findings):
        positions = {frame: position for position, frame in enumerate(_list_frames(folder))}
        with findings.parsing(file := by_frames[folder]):
            listed = cvat.read(file.parent, file, None, findings, task).samples
            frames = {positions[sample.image]: replace(sample, image=file.parent) for sample in listed}
            samples += make_clips(dict(sorted(frames.items())), video_source, findings)
    return Contents(samples)


def _cut_key_frames(frames: dict[int, Sample], video_source: VideoSource, findings: Findings) -> Iterator[Sample]:
    for position, sample in frames.items():
        shapes = [shape for shape in sample.shapes if shape.label != _EMPTY_FRAME]
        if shapes or _EMPTY_FRAME not in _list_labels(sample):
            yield replace(sample, shapes=shapes, clip=Clip(video_source, 0, video_source.length, position))


def _join_runs(frames: dict[int, Sample], video_source: VideoSource, findings: Findings) -> Iterator[Sample]:
    """Consecutive frames with the same labels are one clip. A single tag in a video labels all of it."""
    labelled = [position for position, sample in frames.items() if _list_labels(sample)]
    for labels, members in groupby(labelled if len(labelled) == 1 else frames, lambda at: _list_labels(frames[at])):
        run = list(members)
        sample = frames[run[0]]
        if not labels:
            message = f"Frames {run[0]} to {run[-1]} have no label; left out."
            findings.warn(sample.origin, "frames without a label", message)
        elif tags := [label for label in labels if label != _EMPTY_FRAME]:
            span = (0, video_source.length) if len(labelled) == 1 else (run[0], run[-1] + 1)
            yield replace(sample, tags=tags, shapes=[], clip=Clip.spanning(video_source, *span))


def _list_labels(sample: Sample) -> list[str]:
    return sorted(set(sample.tags or [shape.label for shape in sample.shapes]))


def _find_ava(folder: Path, kind: Kind | None) -> list[Part]:
    """CSV rows of a video, a time, a box and an action."""
    if kind is None and not (find_subfolder(folder, *_FRAME_FOLDERS, "videos") or files_in(folder, VIDEO_SUFFIXES)):
        return []
    tables = [file for top in (folder, find_subfolder(folder, "annotations")) for file in files_in(top, {".csv"})]
    task = TaskType.ACTION_DETECTION
    return [Part(f, subset_in(f.stem), partial(_read_ava, folder, f), task) for f in tables if mentions(f, _AVA_ROW)]


def _read_ava(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    lists = [*files_in(file.parent, {".pbtxt"}), *files_in(folder, {".pbtxt"})]
    names = _read_action_names(min(lists, key=lambda found: len(found.name))) if lists else {}
    videos: dict[str, Rows] = defaultdict(lambda: defaultdict(list))
    lines = [(number, line) for number, line in read_lines(file) if not line.lower().startswith("sep=")]
    delimiter = documents.csv_delimiter([line for _, line in lines])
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
    return Contents(_read_key_frames(folder, file, videos, findings), list(names.values()))


def _read_action_names(file: Path) -> dict[int, str]:
    names = {}
    for block in re.findall(r"\{([^{}]*)\}", read_text(file)):
        name, number = re.search(r"""name\s*:\s*(["'])(.*?)\1""", block), re.search(r"(?:\b|_)id\s*:\s*(\d+)", block)
        names[int(number[1]) if number else 0] = label_name(name and name[2])
    return dict(sorted(names.items()))


def _read_key_frames(folder: Path, file: Path, videos: dict[str, Rows], findings: Findings) -> Iterator[Sample]:
    places = {fold_name(video.stem): video for video in files_under(folder, VIDEO_SUFFIXES)}
    places |= {fold_name(sub.name): sub for sub in folders_in(find_subfolder(folder, *_FRAME_FOLDERS))}
    for name in [name for name in videos if fold_name(name) not in places]:
        findings.error(file, "missing video", f"There is neither a video '{name}' nor frames/{name}. Add one of them.")
    found = {places[fold_name(name)]: rows for name, rows in videos.items() if fold_name(name) in places}
    corners = [value for rows in found.values() for shapes in rows.values() for s in shapes for value in s.box or ()]
    fractional = max(corners, default=0) <= 1.5
    for place, video_source in _open_videos(found, findings):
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
        digits = [re.findall(r"\d+", file.stem) for file in _list_frames(place)]
        keys = {float(found[-1]): position for position, found in enumerate(digits) if found}
    return {time: key for time, key in keys.items() if 0 <= key < length}


class _Stretch(NamedTuple):
    video: str
    label: str
    start: float
    end: float


def _find_kinetics(folder: Path, kind: Kind | None) -> list[Part]:
    """A CSV or JSON file for each subset, which gives a stretch of each video a label."""
    homes = folder, find_subfolder(folder, "annotations")
    found = [file for home in homes for file in files_in(home, {".csv", ".json"})]
    tables = [file for file in found if file.suffix.lower() == ".csv" and mentions(file, "youtube[ _]id")]
    stems = {file.stem for file in tables}  # Kinetics ships each subset in both forms
    others = [file for file in found if file.suffix.lower() == ".json" and file.stem not in stems]
    tables += [file for file in others if mentions(file, r'"segment"\s*:\s*\[')]
    task = TaskType.ACTION_CLASSIFICATION
    return [Part(file, _name_subset(file), partial(_read_kinetics, folder, file), task) for file in tables]


def _name_subset(file: Path) -> str | None:
    return subset_in(file.stem.lower().replace("validate", "val"))


def _read_kinetics(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    findings.use(file.with_suffix(".json"))
    rows, samples = _match_videos(folder, file, findings), []
    for path, video in _open_videos(rows, findings):
        for row in rows[path]:
            if isinstance(video, Video) and (clip := _cut_clip(video, row, is_cut=len(rows[path]) == 1)):
                samples.append(Sample(path, file, tags=[row.label], clip=clip))
            else:
                message = f"{path.name} ends before second {row.start:g}, where '{row.label}' begins; left out."
                findings.warn(file, "stretch outside the video", message)
    return Contents(samples)


def _match_videos(folder: Path, file: Path, findings: Findings) -> dict[Path, list[_Stretch]]:
    by_id = defaultdict(list)
    for video in files_under(folder, VIDEO_SUFFIXES):
        by_id[fold_name(re.sub(_CUT_SUFFIX, "", video.stem))].append(video)
    rows = defaultdict(list)
    for row in _read_stretches(file, findings):
        name = Path(row.video).stem if Path(row.video).suffix.lower() in VIDEO_SUFFIXES else row.video
        namesakes = by_id[fold_name(re.sub(_CUT_SUFFIX, "", name))]
        if matches := _pick_videos(namesakes, name, row, _name_subset(file), folder):
            if len(matches) > 1:
                findings.error(file, "ambiguous video", f"{len(matches)} files are named '{row.video}'. Keep one.")
            rows[matches[0]].append(row)
        else:  # only a warning, since every download of Kinetics lacks some videos
            findings.warn(file, "missing video", f"There is no video '{row.video}'; its row is left out.")
    return rows


def _pick_videos(videos: list[Path], name: str, row: _Stretch, subset: str | None, root: Path) -> list[Path]:
    """Among videos with one id, prefer in turn: this stretch, this spelling, this subset, this label's folder."""
    cut = f"_{int(row.start):06d}_{int(row.end):06d}"

    def fit(video: Path) -> tuple[bool, ...]:
        folders = video.relative_to(root).parts[:-1]
        in_subset = subset in map(subset_named, folders)
        return video.stem.endswith(cut), video.stem.startswith(name), in_subset, row.label in folders

    usable = [v for v in videos if v.stem == name or v.stem.endswith(cut) or not re.search(_CUT_SUFFIX, v.stem)]
    return [video for video in usable if fit(video) == max(map(fit, usable))]


def _cut_clip(video: Video, row: _Stretch, is_cut: bool) -> Clip | None:
    """A video that only one row names, and that is no longer than its stretch, has been cut to it already."""
    if is_cut and video.length / video.rate <= row.end - row.start + _SLACK_SECONDS:
        return Clip.spanning(video)
    start = video.position_at(row.start)
    stop = min(video.length, max(start + 1, video.position_at(row.end)))
    return Clip.spanning(video, start, stop) if start < video.length else None


def _read_stretches(file: Path, findings: Findings) -> Iterator[_Stretch]:
    if file.suffix.lower() == ".json":
        for video, entry in read_json(file).items():
            with findings.parsing(file, f"The entry '{video}'"):
                yield _parse_stretch(video, entry["annotations"]["label"], *entry["annotations"]["segment"])
        return
    header, lines = read_table(file, "youtube")
    documents.check_one_subset(
        dict(zip(map(str.lower, header), cells, strict=False)).get("split") for _, cells in lines
    )
    for number, cells in lines:
        with findings.parsing(file, f"Line {number}"):
            row = {name.lower().replace(" ", "_"): cell for name, cell in zip(header, cells, strict=False)}
            yield _parse_stretch(row["youtube_id"], row["label"], row["time_start"], row["time_end"])


def _parse_stretch(video: str, label: str, start: object, end: object) -> _Stretch:
    first, last = (float(str(seconds).replace(",", ".")) for seconds in (start, end))
    if not 0 <= first < last < float("inf"):
        raise Malformed(f"it runs from second {start} to {end}")
    return _Stretch(video, label_name(label), first, last)


CLASS_FOLDERS = Format("video_folders", frozenset({Kind.CLIP_LABELS}), _find_classes)
CVAT_FRAMES = Format("cvat_frames", frozenset(CLIP_KINDS), _find_exports)
AVA = Format("ava", frozenset({Kind.CLIP_BOXES}), _find_ava)
KINETICS = Format("kinetics", frozenset({Kind.CLIP_LABELS}), _find_kinetics)
