"""The command line, which every part reads."""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser("python -m benchmarks.speed", description="otx beside its peers and the bare runtimes")
parser.add_argument("output")
parser.add_argument("parts", nargs="*", help="default: all")
parser.add_argument("--peers", type=Path, default=Path("peers"), help="holds the environments getitune and anomalib")
parser.add_argument("--gpus", help="such as 0: where both sides train; default: on the CPU")
parser.add_argument("--turns", type=int, default=3, help="how often each side runs, if a run takes under 5 minutes")
parser.add_argument("--peer-minutes", type=float, default=40, help="the longest that getitune trains")
parser.add_argument("--earlier", type=Path, help="a checkout of the earlier release, for the part camera_photos")
parser.add_argument("--serve", type=Path, nargs=2, metavar=("MODEL", "IMAGE"), help="for the parts on the server")
OPTIONS = parser.parse_intermixed_args()
