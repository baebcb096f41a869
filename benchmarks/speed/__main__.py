"""otx beside its peers and beside the bare runtimes. docs/benchmarks.md has the method."""

from benchmarks.harness import run_parts
from benchmarks.speed.camera import antialiasing, camera_photos
from benchmarks.speed.growth import growth, million_boxes
from benchmarks.speed.options import OPTIONS
from benchmarks.speed.peers import anomalib, getitune_int8, getitune_training
from benchmarks.speed.server import server, server_memory
from benchmarks.speed.serving import folder, folder_cpu, one_image, start_up
from benchmarks.speed.training import compiling, fine_tuning

BESIDE_RUNTIMES = start_up, folder, folder_cpu, one_image, server, server_memory, fine_tuning, compiling
BESIDE_PEERS = anomalib, getitune_training, getitune_int8
ON_LARGE_INPUTS = growth, million_boxes, camera_photos, antialiasing
run_parts(*BESIDE_RUNTIMES, *BESIDE_PEERS, *ON_LARGE_INPUTS, words=[OPTIONS.output, *OPTIONS.parts])
