"""Kinetics: a CSV or JSON file for each subset, which gives a stretch of each video a label."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from otx.api.entities.task_type import TaskType
from otx.data.checks.problems import Findings, Malformed
from otx.data.documents import check_one_subset, label_name, mentions, read_json, read_table
from otx.data.files import files_in, files_under, find_subfolder, subset_in, subset_named
from otx.data.records import Contents, Format, Kind, Part, Sample
from otx.data.videos import open_videos
from otx.runtime.inputs import VIDEO_SUFFIXES, fold_name
from otx.runtime.media.video import Clip, Video

_SLACK_SECONDS = 0.5  # how much longer than its stretch a video that was cut to it may be
_CUT_SUFFIX = r"_\d{6}_\d{6}$"  # the usual downloaders append the stretch's seconds to the id


class _Row(NamedTuple):
    video: str
    label: str
    start: float
    end: float


def find(folder: Path, kind: Kind | None) -> list[Part]:
    homes = folder, find_subfolder(folder, "annotations")
    files = [file for home in homes for file in files_in(home, {".csv", ".json"})]
    tables = [file for file in files if file.suffix.lower() == ".csv" and mentions(file, "youtube[ _]id")]
    stems = {file.stem for file in tables}  # Kinetics ships each subset in both forms
    others = [file for file in files if file.suffix.lower() == ".json" and file.stem not in stems]
    tables += [file for file in others if mentions(file, r'"segment"\s*:\s*\[')]
    task = TaskType.ACTION_CLASSIFICATION
    return [Part(file, _name_subset(file), partial(_read, folder, file), task) for file in tables]


def _name_subset(file: Path) -> str | None:
    return subset_in(file.stem.lower().replace("validate", "val"))


def _read(folder: Path, file: Path, findings: Findings, task: TaskType | None) -> Contents:
    findings.use(file.with_suffix(".json"))
    rows, samples = _match_videos(folder, file, findings), []
    for path, video in open_videos(rows, findings):
        for row in rows[path]:
            if isinstance(video, Video) and (clip := _cut_clip(video, row, is_cut=len(rows[path]) == 1)):
                samples.append(Sample(path, file, tags=[row.label], clip=clip))
            else:
                message = f"{path.name} ends before second {row.start:g}, where '{row.label}' begins; left out."
                findings.warn(file, "stretch outside the video", message)
    return Contents(samples)


def _match_videos(folder: Path, file: Path, findings: Findings) -> dict[Path, list[_Row]]:
    by_id = defaultdict(list)
    for video in files_under(folder, VIDEO_SUFFIXES):
        by_id[fold_name(re.sub(_CUT_SUFFIX, "", video.stem))].append(video)
    rows = defaultdict(list)
    for row in _read_rows(file, findings):
        name = Path(row.video).stem if Path(row.video).suffix.lower() in VIDEO_SUFFIXES else row.video
        namesakes = by_id[fold_name(re.sub(_CUT_SUFFIX, "", name))]
        if matches := _pick_videos(namesakes, name, row, _name_subset(file), folder):
            if len(matches) > 1:
                findings.error(file, "ambiguous video", f"{len(matches)} files are named '{row.video}'. Keep one.")
            rows[matches[0]].append(row)
        else:  # only a warning, since every download of Kinetics lacks some videos
            findings.warn(file, "missing video", f"There is no video '{row.video}'; its row is left out.")
    return rows


def _pick_videos(videos: list[Path], name: str, row: _Row, subset: str | None, root: Path) -> list[Path]:
    """Among videos with one id, prefer in turn: this stretch, this spelling, this subset, this label's folder."""
    cut = f"_{int(row.start):06d}_{int(row.end):06d}"

    def fit(video: Path) -> tuple[bool, ...]:
        folders = video.relative_to(root).parts[:-1]
        in_subset = subset in map(subset_named, folders)
        return video.stem.endswith(cut), video.stem.startswith(name), in_subset, row.label in folders

    usable = [v for v in videos if v.stem == name or v.stem.endswith(cut) or not re.search(_CUT_SUFFIX, v.stem)]
    return [video for video in usable if fit(video) == max(map(fit, usable))]


def _cut_clip(video: Video, row: _Row, is_cut: bool) -> Clip | None:
    """A video that only one row names, and that is no longer than its stretch, has been cut to it already."""
    if is_cut and video.length / video.rate <= row.end - row.start + _SLACK_SECONDS:
        return Clip.spanning(video)
    start = video.position_at(row.start)
    stop = min(video.length, max(start + 1, video.position_at(row.end)))
    return Clip.spanning(video, start, stop) if start < video.length else None


def _read_rows(file: Path, findings: Findings) -> Iterator[_Row]:
    if file.suffix.lower() == ".json":
        for video, entry in read_json(file).items():
            with findings.parsing(file, f"The entry '{video}'"):
                yield _parse_row(video, entry["annotations"]["label"], *entry["annotations"]["segment"])
        return
    header, lines = read_table(file, "youtube")
    check_one_subset(dict(zip(map(str.lower, header), cells, strict=False)).get("split") for _, cells in lines)
    for number, cells in lines:
        with findings.parsing(file, f"Line {number}"):
            row = {name.lower().replace(" ", "_"): cell for name, cell in zip(header, cells, strict=False)}
            yield _parse_row(row["youtube_id"], row["label"], row["time_start"], row["time_end"])


def _parse_row(video: str, label: str, start: object, end: object) -> _Row:
    first, last = (float(str(seconds).replace(",", ".")) for seconds in (start, end))
    if not 0 <= first < last < float("inf"):
        raise Malformed(f"it runs from second {start} to {end}")
    return _Row(video, label_name(label), first, last)


FORMAT = Format("kinetics", frozenset({Kind.CLIP_LABELS}), find)
