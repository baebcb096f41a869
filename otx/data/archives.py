"""The store in the user's cache, for data without files of its own, and unpacking ZIP and TAR files into it."""

import filecmp
import hashlib
import logging
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from otx.api.errors import InputError
from otx.data.documents import peek
from otx.data.files import folders_in, subset_in, subset_named
from otx.runtime.inputs import is_litter, walk_files

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1  # flags of a ZIP entry
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)
_MOST_FILES, _MOST_GROWTH, _ALWAYS_ALLOWED_BYTES = 1_000_000, 100, 10**8
PART_NUMBER = re.compile(r"([-_. ]\d{3}|[-_. ]?(part|vol|shard)[-_. ]?\d+([-_ ]?of[-_ ]?\d+)?| ?\(\d+\))$", re.I)
_SEAL = ".seal"  # describes an entry's files as they were written, and is touched on each use
_KEPT_SECONDS = 14 * 24 * 3600


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def is_unpacked(archive: Path) -> bool:
    """Whether a folder of its name lies beside it or holds it."""
    return _stem(archive) == archive.parent.name or archive.with_name(_stem(archive)).is_dir()


def unpack(source: Path, new: list[Path] | None = None) -> Path:
    """The folder with the content of an archive, or of a folder whose archives are the parts of one dataset.

    `new` gets the cache's entry if it had to be made.
    """
    paths = _list_folder(source) if source.is_dir() else [source]
    # Copying tools keep a file's size and mtime, but cannot keep its ctime.
    versions = [(path.stat().st_size, path.stat().st_ctime_ns, peek(path)) for path in paths if path.is_file()]
    place, version = (hashlib.sha256(ascii(key).encode()).hexdigest()[:16] for key in (source, (paths, versions)))
    entry, name = store_folder() / f"{place}-{version}", _stem(paths[0]) if len(paths) == 1 else source.name
    if not is_intact(entry):
        for outdated in set(store_folder().glob(f"{place}-*")) - {entry}:
            shutil.rmtree(outdated, ignore_errors=True)
        with new_entry() as staging:
            if len(paths) == 1:
                _extract(paths[0], staging / name)
            else:
                _assemble(paths, staging / name, staging / ".parts")
            keep_entry(staging, entry)
        logger.info("Unpacked %s to %s.", source, entry)
        if new is not None:
            new.append(entry)
    mark_used(entry / name)
    return entry / name


def _list_folder(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


def _stem(archive: Path) -> str:
    return next(archive.name[: -len(end)] for end in ARCHIVE_SUFFIXES if archive.name.lower().endswith(end))


def _assemble(paths: Sequence[Path], folder: Path, scratch: Path) -> None:
    folder.mkdir()
    for path in paths:
        if path.is_dir():
            (folder / path.name).symlink_to(path, target_is_directory=True)
        elif not is_archive(path):
            shutil.copyfile(path, folder / path.name)
    contents = _join_parts(list(filter(is_archive, paths)), scratch)
    divided = [content for content in contents if folders_in(content) and not subset_in(content.name)]
    marks = Counter(
        name for each in divided for name in {re.sub(r"\d", "", each.name), *(sub.name for sub in folders_in(each))}
    )
    if max(marks.values(), default=0) > 1:
        raise InputError(
            f"{paths[0].parent}: its archives are so alike that they may be classes or parts of one dataset. "
            "Name parts as in photos-001.zip and photos-002.zip, or unpack them yourself."
        )
    for content in contents:
        name, inner = content.name, _list_folder(content)
        # train.zip may hold train/ or train.csv, and those need no second folder. Its images/ does.
        is_wrapped = len(inner) == 1 and subset_named(name) in (None, subset_in(inner[0].name))
        target = folder / (inner[0].name if is_wrapped and not (folder / inner[0].name).exists() else name)
        if target.exists():
            raise InputError(f"{paths[0].parent}: holds {name} and an archive of it. Keep one of the two.")
        (inner[0] if is_wrapped else content).rename(target)
    shutil.rmtree(scratch)


def _join_parts(archives: Sequence[Path], scratch: Path) -> list[Path]:
    """A folder for each archive, but one for all whose names differ only by the number of a part."""
    names = [PART_NUMBER.sub("", _stem(archive)) or "parts" for archive in archives]
    for archive, name in zip(archives, names, strict=True):
        _extract(archive, part := scratch / ".part")
        whole = scratch / (name if names.count(name) > 1 else _stem(archive))
        for file in walk_files(part):
            target = whole / file.relative_to(part)
            if target.exists() and not filecmp.cmp(file, target, shallow=False):
                raise InputError(f"{archive}: another part holds a different {file.name}. Unpack them yourself.")
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        shutil.rmtree(part)
    return _list_folder(scratch)


def _extract(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    try:
        (_extract_zip if archive.suffix.lower() == ".zip" else _extract_tar)(archive, folder)
    except tarfile.FilterError as error:
        raise InputError(f"{archive}: '{error.tarinfo.name}' is no plain file within it. Pack it again.") from error
    except _DAMAGED as error:
        raise InputError(f"{archive}: is damaged or incomplete. Download it again, or unpack it yourself.") from error
    except OSError as error:
        raise InputError(f"{archive}: cannot be unpacked to {folder}: {error.strerror or 'it is damaged'}.") from error


def _extract_tar(archive: Path, folder: Path) -> None:
    size, free = 0, shutil.disk_usage(folder).free
    with tarfile.open(archive) as tar:
        for count, member in enumerate(tar, 1):
            _check_limits(archive, count, size := size + member.size, free)
            tar.extract(member, folder, set_attrs=False, filter="data")
        # tarfile takes any damaged header for the end, and stops short of the checksum of a compressed file.
        tar.fileobj.seek(tar.offset)
        ending = tar.fileobj.read(2 * tarfile.RECORDSIZE)
        if any(ending) or not tarfile.BLOCKSIZE <= len(ending) <= tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE:
            raise EOFError


def _extract_zip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        members = zipped.infolist()
        if any(member.flag_bits & _ENCRYPTED for member in members):
            raise InputError(f"{archive}: needs a password. Unpack it yourself, and give its folder.")
        _check_limits(archive, len(members), sum(each.file_size for each in members), shutil.disk_usage(folder).free)
        if twice := [name for name, count in Counter(zipped.namelist()).items() if count > 1 and name[-1] != "/"]:
            raise InputError(f"{archive}: holds several files named {twice[0]}. Pack it again.")
        for member in members:
            if not member.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 without saying so
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
            zipped.extract(member, folder)


def _check_limits(archive: Path, files: int, size: int, free: int) -> None:
    if files > _MOST_FILES or size > max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * archive.stat().st_size):
        limits = f"{_MOST_GROWTH} times its size, or {_MOST_FILES:,} files"
        raise InputError(f"{archive}: unpacks to more than {limits}. If you trust it, unpack it yourself.")
    if size > free:
        raise InputError(
            f"{archive}: unpacks to {size / 1e9:.1f} GB, but {store_folder()} has {free / 1e9:.1f} GB free. "
            "Set XDG_CACHE_HOME to a larger disk, or unpack it yourself."
        )


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def store_folder() -> Path:
    return cache_home() / "otx" / "datasets-v1"


@contextmanager
def new_entry() -> Iterator[Path]:
    """A hidden folder in the store. Give it to `keep_entry` when it is whole; otherwise it is removed."""
    try:
        store_folder().mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".", dir=store_folder()))
    except OSError as error:
        raise InputError(f"Cannot write to {store_folder()}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def keep_entry(staging: Path, entry: Path) -> None:
    """Make the folder this entry, unless another process has, and remove the entries that are long out of use."""
    (staging / _SEAL).write_text(_describe_files(staging))
    if not is_intact(entry):
        shutil.rmtree(entry, ignore_errors=True)
        with suppress(OSError):
            staging.rename(entry)
    for seal in store_folder().glob(f"*/{_SEAL}"):
        with suppress(OSError):
            if seal.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(seal.parent)


def is_intact(entry: Path) -> bool:
    """Cleaning tools remove single files from a cache, and people edit them there."""
    try:
        return (entry / _SEAL).read_text() == _describe_files(entry)
    except OSError:
        return False


def mark_used(path: Path) -> None:
    """Keep the entry that holds this path, if one does."""
    for entry in (folder for folder in path.parents if folder.parent == store_folder()):
        with suppress(OSError):
            os.utime(entry / _SEAL)


def _describe_files(entry: Path) -> str:
    found = [os.lstat(f"{top}/{name}") for top, _, names in os.walk(entry) for name in names if name != _SEAL]
    return f"{len(found)} {sum(each.st_size for each in found)} {sum(each.st_mtime_ns for each in found)}"
