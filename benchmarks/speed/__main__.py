"""otx beside its peers and beside the bare runtimes. docs/speed.md has the method."""

from benchmarks.harness import run_parts
from benchmarks.speed.growth import growth, million_boxes
from benchmarks.speed.options import OPTIONS
from benchmarks.speed.peers import anomalib, getitune_int8, getitune_training
from benchmarks.speed.serving import folder, one_image, start_up
from benchmarks.speed.training import fine_tuning

PARTS = start_up, folder, one_image, fine_tuning, anomalib, getitune_training, getitune_int8, growth, million_boxes
run_parts(*PARTS, words=[OPTIONS.output, *OPTIONS.parts])
