"""The playlists and segments of an HLS stream. FFmpeg would fetch segments without checking their certificates."""

import io
import re
from collections.abc import Mapping
from http.client import HTTPException
from urllib import request
from urllib.parse import unquote, urljoin, urlsplit

_MOST_BYTES = 1 << 28  # of one segment
_ADDRESSES = re.compile(r'(?m)^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+')  # in a playlist


class SegmentFetcher:
    """Serves as PyAV's `io_open`. A failure is kept in `fault`, since FFmpeg would skip the segment and go on."""

    def __init__(self, url: str, timeout: float) -> None:
        parts, logins = urlsplit(url), request.HTTPPasswordMgrWithDefaultRealm()
        host = parts.netloc.rpartition("@")[2]
        if parts.username:
            logins.add_password(
                None, f"{parts.scheme}://{host}", unquote(parts.username), unquote(parts.password or "")
            )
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
