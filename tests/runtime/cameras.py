"""Network cameras on loopback, which ask for a password and send at their own pace, and a server of files."""

import base64
import http.server
import io
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count, cycle

import av
from PIL import Image

PASSWORD = "s3cret-Pass"
_LOGIN = "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()


class _Camera(socketserver.ThreadingTCPServer):
    """Repeats its frames. `lengths` says after how many it ends each connection; then it takes no more."""

    daemon_threads = True

    def __init__(self, frames, rate=50, lengths=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.packets, self.rate, self.sent = self.encoded(frames), rate, 0
        self._lengths = None if lengths is None else list(lengths)
        self.host = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{self.scheme}://admin:{PASSWORD}@{self.host}/{PASSWORD}/live?key={PASSWORD}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        return self._lengths != []

    def paced(self):
        numbers = count() if self._lengths is None else range(self._lengths.pop(0))
        for number, packet in zip(numbers, cycle(self.packets)):
            yield number, packet
            self.sent += 1
            time.sleep(1 / self.rate)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while words := self.rfile.readline().decode(errors="replace").split():
                lines = iter(lambda: self.rfile.readline().decode(errors="replace").strip(), "")
                headers = dict(line.partition(": ")[::2] for line in lines)
                if not self.server.answer(words[0], headers, self.wfile.write):
                    return


class HttpCamera(_Camera):
    """Motion JPEG."""

    scheme = "http"

    def encoded(self, frames):
        files = [io.BytesIO() for _ in frames]
        for frame, file in zip(frames, files, strict=True):
            Image.fromarray(frame).save(file, "JPEG", quality=95)
        return [file.getvalue() for file in files]

    def answer(self, method, headers, write):
        if headers.get("Authorization") != _LOGIN:
            write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\nConnection: close\r\n\r\n')
            return False
        write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        for _, jpeg in self.paced():
            write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg))
        return False


class RtspCamera(_Camera):
    """H.264 in RTP, interleaved on the RTSP connection."""

    scheme = "rtsp"
    _DESCRIPTION = (
        "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
        "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
    )

    def encoded(self, frames):
        codec = av.CodecContext.create("libx264", "w")
        (codec.height, codec.width), codec.pix_fmt = frames[0].shape[:2], "yuv420p"
        codec.options = {"tune": "zerolatency", "g": "1", "crf": "30"}
        packets = [packet for frame in frames for packet in codec.encode(av.VideoFrame.from_ndarray(frame))]
        return [[unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:]] for packet in packets]

    def answer(self, method, headers, write):
        status, fields, body = "200 OK", {"CSeq": headers.get("CSeq"), "Session": "1"}, ""
        if headers.get("Authorization") != _LOGIN:
            status, fields["WWW-Authenticate"] = "401 Unauthorized", 'Basic realm="camera"'
        elif method == "DESCRIBE":
            body = self._DESCRIPTION
        elif method == "SETUP":
            fields["Transport"] = "RTP/AVP/TCP;unicast;interleaved=0-1"
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        write(f"RTSP/1.0 {status}\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        if method != "PLAY":
            return True
        sequence = count()
        for number, units in self.paced():
            for unit in units:
                kind = 96 | (0x80 if unit is units[-1] else 0)
                header = struct.pack(">BBHII", 0x80, kind, next(sequence) % 65536, number * 90000 // self.rate, 1)
                write(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)
        return False


def write_certificate(path):
    """One for 127.0.0.1 that signs itself, with its key."""
    words = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", f"/CN={path.stem}"]
    words += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path.with_suffix(".key"), "-out", path]
    subprocess.run(["openssl", "req", *words], check=True, capture_output=True)
    return path


class FileServer(http.server.ThreadingHTTPServer):
    """Serves a folder, and under /moved/ redirects to it. `share` is how much of each file it sends."""

    def __init__(self, folder, certificate=None, states_length=True, share=1.0, has_login=False):
        super().__init__(("127.0.0.1", 0), _FileHandler)
        self.folder, self.states_length, self.share, self.has_login = folder, states_length, share, has_login
        self.served = []
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        login = f"admin:{PASSWORD}@" if has_login else ""
        self.url = f"{'https' if certificate else 'http'}://{login}127.0.0.1:{self.server_port}"

    __enter__, __exit__ = _Camera.__enter__, _Camera.__exit__

    def handle_error(self, *_):
        """Clients hang up."""


class _FileHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        file = self.server.folder / self.path.rpartition("/")[2]
        if self.server.has_login and self.headers["Authorization"] != _LOGIN:
            return self._send(401, {"WWW-Authenticate": 'Basic realm="files"', "Connection": "close"})
        if self.path.startswith("/moved/"):
            return self._send(302, {"Location": f"/{file.name}"}) if file.suffix == ".m3u8" else self._send(404, {})
        if not file.is_file():
            return self._send(404, {})
        self.server.served.append(file.name)
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        content = file.read_bytes()[int(first) : int(last) + 1] if last else file.read_bytes()
        self._send(206 if last else 200, {"Content-Length": len(content)} if self.server.states_length else {})
        return self.wfile.write(content[: int(len(content) * self.server.share)])

    def _send(self, status, fields):
        self.send_response(status)
        for name, value in fields.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
