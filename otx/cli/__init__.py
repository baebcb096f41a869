"""The command line. Its commands are described here, so that `otx --help` imports none of them."""

import re

_HELP = """
quickstart: Run the whole job, from images to an INT8 model, on your folder or on a sample.
  otx quickstart
  otx quickstart photos --time-budget 5m
find: List the templates or the backbones.
  otx find --task detection
  otx find --backbone convnext
check: Report every fault of a dataset, and its class counts.
  otx check photos
select: Pick the images to label first, from folders and videos.
  otx select photos video.mp4 --count 40 -o picked
convert: Write a dataset in another format, with its images and subsets.
  otx convert photos --format yolo -o photos-yolo
build: Make a workspace, in which the other commands need no flags.
  otx build --train-data-roots photos --workspace project
train: Train a model.
  otx train --train-data-roots photos -o run
  otx train --train-data-roots photos --time-budget 10m params --augmentation.max_rotation 15
  otx train --resume-from run
eval: Score a model on labelled images.
  otx eval --load-weights run --test-data-roots photos
  otx eval --load-weights run --test-data-roots photos params --tiling_parameters.enable_tiling true
compare: Score two models on the same images, and say whether one is better.
  otx compare run new-run --test-data-roots photos
calibrate: Choose a model's thresholds on new images, without training.
  otx calibrate --load-weights run --val-data-roots new-photos --recall 0.95
predict: Run a model on an image, a folder, a video or a stream.
  otx predict --load-weights run -i new-photos
  otx predict --load-weights run -i video.mp4 --threshold 0.6
export: Export a model to OpenVINO or ONNX, and check it against torch.
  otx export --load-weights run -o exported
  otx export --load-weights run --export-type onnx
optimize: Quantize a model to INT8, within an allowed loss of accuracy.
  otx optimize --load-weights exported --train-data-roots photos --max-drop 0.01 -o int8
drift: Compare new images with the training data.
  otx drift --load-weights int8 -i new-photos
  otx drift --load-weights int8 -i 0 --max-frames 300
explain: Write saliency maps.
  otx explain --load-weights run -i photo.jpg --process-saliency-maps
demo: Draw a model's predictions on an image, a folder, a video or a stream.
  otx demo --load-weights int8 -i video.mp4 --display-perf
deploy: Pack an exported model with its runtime and a demo, as a zip archive.
  otx deploy --load-weights int8 -o package
serve: Answer images over HTTP.
  otx serve --load-weights int8
  otx serve --load-weights int8 --host 0.0.0.0 --token-file token.txt
benchmark: Measure a model's size, memory, latency and throughput on this machine.
  otx benchmark --load-weights int8 --device CPU
runs: List and compare training runs.
  otx runs
  otx runs --compare run new-run
jobs: List submitted jobs; show, follow or cancel one, or fetch its results.
  otx jobs
  otx jobs logs run --wait
"""
COMMANDS: dict[str, str] = dict(re.findall(r"^(\w+): (.*)", _HELP, re.MULTILINE))  # each one's summary
EXAMPLES: dict[str, list[str]] = {name: re.findall(rf"  (otx {name}\b.*)", _HELP) for name in COMMANDS}
