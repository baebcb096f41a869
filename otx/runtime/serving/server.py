"""Listening, until Ctrl-C or SIGTERM."""

import ipaddress
import logging
import re
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import APIRouter

from otx.api.errors import InputError
from otx.runtime.model import Model
from otx.runtime.serving.app import Service, create_app

logger = logging.getLogger(__name__)

HOST, PORT, MAX_QUEUE = "127.0.0.1", 8000, 32


def serve_model(load: Callable[[], Model], host: str, port: int, token_file: Path | None, max_queue: int) -> None:
    if max_queue < 1:
        raise InputError("--max-queue must be at least 1.")
    serve_routes(_open_model_routes(load, max_queue), host, port, token_file)


def serve_routes(routes: AbstractContextManager[APIRouter], host: str, port: int, token_file: Path | None) -> None:
    """The address is checked before the routes are opened. A stop finishes the requests under way."""
    if not 0 <= port <= 65535:
        raise InputError("--port must be from 0 to 65535.")
    token = None if token_file is None else read_token(token_file)
    with _listen(host, port, has_token=token is not None) as listener, routes as opened, suppress(KeyboardInterrupt):
        config = uvicorn.Config(create_app(opened, token, host), log_config=None, access_log=False, ws="none")
        logger.info("Serving at http://%s:%d/", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


@contextmanager
def _open_model_routes(load: Callable[[], Model], max_queue: int) -> Iterator[APIRouter]:
    model = load()
    for throughput in (False, True):  # so that no request waits for the compiler
        model.predict_item(model.pipeline.export_spec().example_inputs()[0], throughput=throughput)
    with ThreadPoolExecutor(max(1, model.batch_and_threads()[1]), "otx") as workers:
        yield Service(model, workers, max_queue).make_routes()


def read_token(path: Path) -> str:
    try:
        token = path.expanduser().read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give a file that holds the token.") from error
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise InputError(f"{path}: must hold one word of 16 or more ASCII characters, saved as UTF-8.")
    return token


def _listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has both
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(f"Other machines can reach {host}. Give --token-file, with a secret that they must send.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body would wait 40 ms
    return listener
