"""Serve this package's model over HTTP: POST an image to /predict, or open / in a browser."""

import argparse
import sys
from pathlib import Path

from demo import add_model_flags, load, run_program

from otx.runtime.serving.server import HOST, MAX_QUEUE, PORT, serve_model


def run(options: argparse.Namespace) -> None:
    address = options.host, options.port
    serve_model(lambda: load(options.models, options.device), *address, options.token_file, options.max_queue)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--host", default=HOST, help=f"Any but a loopback address needs --token-file. Default: {HOST}.")
    add("--port", type=int, default=PORT, help=f"0 takes a free one. Default: {PORT}.")
    add("--token-file", type=Path, help="Holds the secret that clients must send as a bearer token.")
    add("--max-queue", type=int, default=MAX_QUEUE, help=f"The most requests under way. Default: {MAX_QUEUE}.")
    add_model_flags(parser)
    sys.exit(run_program(parser, run))
