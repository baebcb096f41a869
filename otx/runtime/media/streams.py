"""Cameras and network streams, whose frames come whether or not a model is ready for them."""

import io
import logging
import math
import os
import re
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
from urllib import request
from urllib.parse import unquote, urljoin, urlsplit

import cv2

from otx.api.errors import InputError, OTXError, require
from otx.runtime.items import Array, Item
from otx.runtime.libraries import av
from otx.runtime.media.images import ArraySource
from otx.runtime.media.video import Clip, FrameSequence, open_container, upright_pixels

logger = logging.getLogger(__name__)

RECONNECT_SECONDS = 30.0
SCHEMES = ("rtsp", "rtsps", "http", "https")
_SILENCE_SECONDS = 10.0  # after which a connection counts as lost
_RETRY_SECONDS = 0.5
_FFMPEG_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls,rtp,udp,crypto,httpproxy",  # so a playlist cannot name a local file
    "rtsp_transport": "tcp",  # UDP loses packets, and with them parts of frames
    "tls_verify": "1",
    "analyzeduration": "500000",  # microseconds; the default holds back the first answer for five seconds
}
_PLAYLISTS = {"hls", "dash", "concat", "imf"}  # FFmpeg's formats that open further addresses, without those options
_END_SECONDS = 0.2  # by which a file's last packet may end before the length that it states

Pixels = Callable[[], Array]  # converts a frame to RGB, which a dropped one is spared
Connection = Generator[tuple[Pixels, float | None], None, None]  # each frame with its timestamp, if that is a file's
_MOST_BYTES = 1 << 28  # of one segment
_ADDRESSES = re.compile(r'(?m)^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+')  # in a playlist


class _Lost(Exception):
    """A source gives no more frames. The text holds nothing of its address."""


class _Frame(NamedTuple):
    number: int
    time: float
    pixels: Pixels
    timestamp: float | None


_Window = list[_Frame]


class FrameStream(ABC):
    """A source of frames. Its `str` and its `name` are safe to show."""

    name: str  # in results, and for files
    _shown: str  # in messages
    _advice: str  # for a source that has never given a frame
    is_live = True  # or else a file on a server, of which no frame is dropped; known from the first frame on
    rate = 0.0  # of such a file

    def __init__(self, reconnect: float = RECONNECT_SECONDS) -> None:
        self.reconnect = reconnect
        self.time = 0.0  # when the frame of the latest item arrived, in seconds since 1970
        self.dropped = 0
        self.wanted_size: Sequence[int] | None = None  # the height and width to ask a camera for
        self.loss: OTXError | None = None  # why the items have ended early, to raise once their results are kept

    def __str__(self) -> str:
        return self._shown

    @abstractmethod
    def _connect(self) -> Connection:
        """The frames of one connection. Raises `_Lost`, unless the source ends in order."""

    def items(self, step: int = 1, window: int | None = None, most: int | None = None) -> Generator[Item, None, None]:
        """An item for every `step`-th frame. Of a live source, those that the caller is too slow for are dropped.

        With a `window`, for an action model, each item is a clip of that many frames, the last that came.
        """
        stop, first = threading.Event(), None
        try:
            with closing(self._read_windows(step, window or 1, stop)) as windows:
                first = next(windows)
                every = (frames for frames in chain([first], windows))
                wanted = self._newest(first, windows, stop) if self.is_live else every
                with closing(wanted):
                    yield from (self._make_item(frames, window) for frames in islice(wanted, most))
        except _Lost as error:
            if first is None:
                raise InputError(f"Cannot read {self}: {error}. {self._advice}") from None
            outcome = "has not come back. A longer --reconnect, or inf, waits for it" if self.is_live else "broke off"
            self.loss = OTXError(f"Stopped, since {self} {outcome}. The cause: {error}.")

    def _newest(self, first: _Window, rest: Iterator[_Window], stop: threading.Event) -> Generator[_Window, None, None]:
        """Reads a source in a thread, and holds only what came last."""
        waiting, arrived, ending = deque([first], maxlen=1), threading.Event(), Future[None]()

        def read() -> None:
            try:
                for frames in rest:
                    self.dropped += len(waiting)
                    waiting.append(frames)
                    arrived.set()
                ending.set_result(None)
            except Exception as error:
                ending.set_exception(error)
            arrived.set()

        (thread := threading.Thread(target=read, name="otx-stream", daemon=True)).start()
        try:
            while not ending.done() or waiting:
                arrived.wait(0 if waiting else _RETRY_SECONDS)  # on Windows, an endless wait ignores Ctrl-C
                arrived.clear()
                if waiting:
                    yield waiting.pop()
            ending.result()
        finally:
            stop.set()
            thread.join()
            if self.dropped:
                logger.info("Dropped %d frames to keep up with %s.", self.dropped, self)

    def _make_item(self, frames: _Window, window: int | None) -> Item:
        self.time = frames[-1].time
        sources = {frame.number: ArraySource(frame.pixels()) for frame in frames}
        start, stop = frames[0].number, frames[-1].number + 1
        height, width = sources[stop - 1].pixels.shape[:2]
        if window is None:
            return Item(sources[start], self.name, width, height, frame=start, timestamp=frames[0].timestamp)
        clip = Clip.spanning(FrameSequence(sources, height, width, stop), start, stop)
        return replace(clip.item(self.name), timestamp=frames[clip.key - start].timestamp)

    def _read_windows(self, step: int, length: int, stop: threading.Event) -> Generator[_Window, None, None]:
        recent: deque[_Frame] = deque(maxlen=length)
        with closing(self._read_frames(stop)) as frames:
            for number, frame in enumerate(frames):
                recent.append(_Frame(number, time.time(), *frame))
                if len(recent) == length and (number + 1 - length) % step == 0:
                    yield list(recent)
                if stop.is_set():
                    return
        if len(recent) < length:
            yield list(recent)

    def _read_frames(self, stop: threading.Event) -> Connection:
        """Those of one connection after another."""
        has_given, lost_at = False, None
        while not stop.is_set():
            cause = "it has ended"
            try:
                with closing(self._connect()) as connection:
                    for frame in connection:
                        if lost_at is not None:
                            logger.info("Reconnected to %s.", self)
                        has_given, lost_at = True, None
                        yield frame
                if has_given and not self.is_live:
                    return
            except _Lost as error:
                cause = str(error)
            if not (has_given and self.is_live):
                raise _Lost(cause)
            if lost_at is None:
                lost_at = time.monotonic()
                logger.warning("Lost %s: %s. Trying again for %g s.", self, cause, self.reconnect)
            if time.monotonic() - lost_at >= self.reconnect:
                raise _Lost(cause)
            stop.wait(_RETRY_SECONDS)


class Camera(FrameStream):
    def __init__(self, number: int, reconnect: float = RECONNECT_SECONDS) -> None:
        super().__init__(reconnect)
        self.number, self.name, self._shown = number, f"camera{number}", f"camera {number}"
        self._advice = f"There is no file '{number}' either. Connect or free the camera, or give a file or a folder."

    def _connect(self) -> Connection:
        camera, size = cv2.VideoCapture(self.number), None
        try:
            if self.wanted_size:  # its driver takes the nearest that it has; unasked, that is 640 x 480
                camera.set(cv2.CAP_PROP_FRAME_WIDTH, self.wanted_size[1])
                camera.set(cv2.CAP_PROP_FRAME_HEIGHT, self.wanted_size[0])
            while (grabbed := camera.read())[0]:
                if size != (size := grabbed[1].shape[1::-1]):
                    asked = " The training images have {1}x{0}.".format(*self.wanted_size) if self.wanted_size else ""
                    logger.info("The frames of %s have %dx%d pixels.%s", self, *size, asked)
                yield partial(cv2.cvtColor, grabbed[1], cv2.COLOR_BGR2RGB), None
        finally:
            camera.release()
        raise _Lost("it gives no picture")


class NetworkStream(FrameStream):
    """Cameras take passwords in the login, the path and the query, so no more than the host is ever shown."""

    name = "stream"
    _advice = "Check the address, any certificate, and the login, in which / ? # and @ need percent-encoding."

    def __init__(self, url: str, reconnect: float = RECONNECT_SECONDS) -> None:
        super().__init__(reconnect)
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if scheme not in SCHEMES:
            raise InputError(f"A {scheme}:// address cannot be read. Give one that starts with rtsp:// or http://.")
        self._url, self._shown = f"{scheme}://{rest}", f"the {scheme} stream"
        try:
            parts = urlsplit(self._url)
            is_clear = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_clear = False
        if is_clear:  # or else a password with a slash may have been taken for the host
            self._shown = f"{scheme}://{parts.netloc.rpartition('@')[2]}"

    def _connect(self) -> Connection:
        require("av", f"Reading {self}")
        self._segments: SegmentFetcher | None = None
        try:
            with self._open() as container:
                yield from self._decode(container)
        except av.error.ExitError:
            raise _Lost(f"it has been silent for {_SILENCE_SECONDS:g} s") from None
        except (av.FFmpegError, OSError) as error:  # whose text holds the whole address
            self._check_segments()
            raise _Lost(str(error.strerror).lower()) from None

    def _open(self) -> "av.container.InputContainer":
        trusted = ssl.get_default_verify_paths().cafile  # the FFmpeg in a wheel does not know where this system's are
        options = _FFMPEG_OPTIONS | ({"ca_file": trusted} if trusted else {})
        open_url = partial(open_container, timeout=_SILENCE_SECONDS)
        try:
            formats = ",".join(av.formats_available - _PLAYLISTS)
            return open_url(self._url, options=options | {"format_whitelist": formats})
        except av.error.ArgumentError:  # its format is not on the list
            if not self._url.startswith("http"):
                raise
        self._segments = SegmentFetcher(self._url, _SILENCE_SECONDS)
        options |= {"http_persistent": "0", "http_multiple": "0"}
        return open_url(self._segments.url, format="hls", options=options, io_open=self._segments)

    def _decode(self, container: "av.container.InputContainer") -> Connection:
        if not container.streams.video:
            raise _Lost("it has no picture")
        video, start = container.streams.video[0], None
        self.is_live, self.rate = not _is_file(container), float(video.average_rate or video.guessed_rate or 0)
        for packet in chain(self._read_packets(container), [None]):  # None flushes the decoder
            with suppress(av.error.InvalidDataError):  # a stream that is joined midway starts with pieces of frames
                for frame in video.decode(packet):
                    start = frame.time if start is None else start
                    is_timed = not self.is_live and frame.time is not None
                    yield partial(upright_pixels, frame), frame.time - start if is_timed else None

    def _read_packets(self, container: "av.container.InputContainer") -> Iterator["av.Packet"]:
        end = 0.0
        try:
            for packet in container.demux():
                self._check_segments()
                if packet.size:
                    end = max(end, float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream is container.streams.video[0]:
                    yield packet
        except av.error.OSError:
            # To FFmpeg, every file without Content-Length ends in an error. Its duration tells whether it is whole.
            missing = (container.duration or math.inf) / av.time_base - end
            if self.is_live or (container.size or 0) > 0 or missing > _END_SECONDS:
                raise
        self._check_segments()

    def _check_segments(self) -> None:
        if self._segments and self._segments.fault:
            raise _Lost(self._segments.fault) from None


def _is_file(container: "av.container.InputContainer") -> bool:
    """A live playlist has a size too, and a live MP4 has the duration of its first fragment."""
    if container.format.name != "hls" and (container.size or 0) > 0:
        return True
    return bool(container.streams.video[0].frames if "mp4" in container.format.name else container.duration)


def is_address(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[A-Za-z][\w+.-]+://", source) is not None


def file_input(source: str | os.PathLike[str]) -> Path:
    """For what reads no streams. An address must not become a path, which an error would show with its password."""
    if is_address(source):
        raise InputError("Only `predict`, `demo` and a model's `stream` read an address. Give a file or a folder.")
    return Path(source).expanduser()


def open_input(source: str | os.PathLike[str] | int, reconnect: float = RECONNECT_SECONDS) -> Path | FrameStream:
    """What a path, an address, /dev/videoN or a camera's number names. Nothing is connected to yet.

    A file or folder whose name is a number comes before the camera. A lost source is tried for `reconnect` seconds.
    """
    if not reconnect >= 0:
        raise InputError(f"--reconnect takes seconds from 0 up, or inf; not {reconnect}.")
    if is_address(source):
        return NetworkStream(str(source), reconnect)
    path = Path(str(source) if isinstance(source, int) else source).expanduser()
    match = re.fullmatch(r"(/dev/video)?([0-9]{1,4})", str(path))
    return Camera(int(match[2]), reconnect) if match and (match[1] or not path.exists()) else path


class SegmentFetcher:
    """Fetches an HLS stream's playlists and segments, since FFmpeg would not check their certificates.

    It serves as PyAV's `io_open`. A failure is kept in `fault`, since FFmpeg would skip the segment and go on.
    """

    def __init__(self, url: str, timeout: float) -> None:
        parts, logins = urlsplit(url), request.HTTPPasswordMgrWithDefaultRealm()
        host = parts.netloc.rpartition("@")[2]
        if parts.username:
            user, password = unquote(parts.username), unquote(parts.password or "")
            logins.add_password(None, f"{parts.scheme}://{host}", user, password)
        self.url, self.fault, self._timeout = parts._replace(netloc=host).geturl(), "", timeout
        self._opener = request.build_opener(request.HTTPBasicAuthHandler(logins), request.HTTPDigestAuthHandler(logins))

    def __call__(self, url: str, flags: int, options: Mapping[str, str]) -> io.BytesIO:
        if not url.startswith(("http://", "https://")):
            self.fault = self.fault or "its segments are encrypted, or are not on an HTTP server"
        try:
            return io.BytesIO(b"" if self.fault else self._fetch(url, options))
        except OSError as error:
            self.fault = f"a part of it cannot be fetched ({getattr(error, 'reason', error)})"
        except (HTTPException, ValueError):  # whose text may hold the address
            self.fault = "a part of it is cut short, too large, or has an invalid address"
        return io.BytesIO()

    def _fetch(self, url: str, options: Mapping[str, str]) -> bytes:
        span = {"Range": f"bytes={options['offset']}-{int(options['end_offset']) - 1}"} if "offset" in options else {}
        with self._opener.open(request.Request(url, headers=span), timeout=self._timeout) as response:
            content = response.read(_MOST_BYTES)
            if response.length or response.read(1) or (span and response.status != 206):
                raise HTTPException
        if not content.startswith(b"#EXTM3U"):
            return content
        # Relative addresses start from where a redirection ended, which FFmpeg cannot know.
        return _ADDRESSES.sub(lambda found: urljoin(response.url, found[0]), content.decode()).encode()
