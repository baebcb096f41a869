"""The examples at the top of each command's help."""

EXAMPLES = {
    "quickstart": ["otx quickstart", "otx quickstart photos --time-budget 5m"],
    "find": ["otx find --task detection", "otx find --backbone convnext"],
    "check": ["otx check photos"],
    "convert": ["otx convert photos --format yolo -o photos-yolo"],
    "build": ["otx build --train-data-roots photos --workspace project"],
    "train": [
        "otx train --train-data-roots photos -o run",
        "otx train --train-data-roots photos --time-budget 10m params --augmentation.max_rotation 15",
        "otx train --resume-from run",
    ],
    "eval": [
        "otx eval --load-weights run --test-data-roots photos",
        "otx eval --load-weights run --test-data-roots photos params --tiling_parameters.enable_tiling true",
    ],
    "compare": ["otx compare run new-run --test-data-roots photos"],
    "calibrate": ["otx calibrate --load-weights run --val-data-roots new-photos --recall 0.95"],
    "predict": [
        "otx predict --load-weights run -i new-photos",
        "otx predict --load-weights run -i video.mp4 --threshold 0.6",
    ],
    "export": ["otx export --load-weights run -o exported", "otx export --load-weights run --export-type onnx"],
    "optimize": ["otx optimize --load-weights exported --train-data-roots photos --max-drop 0.01 -o int8"],
    "explain": ["otx explain --load-weights run -i photo.jpg --process-saliency-maps"],
    "demo": ["otx demo --load-weights int8 -i video.mp4 --display-perf"],
    "deploy": ["otx deploy --load-weights int8 -o package"],
    "serve": ["otx serve --load-weights int8", "otx serve --load-weights int8 --host 0.0.0.0 --token-file token.txt"],
    "benchmark": ["otx benchmark --load-weights int8 --device CPU"],
    "runs": ["otx runs", "otx runs --compare run new-run"],
    "jobs": ["otx jobs", "otx jobs logs run --wait"],
}


def with_examples(command: str, summary: str) -> str:
    """The description of a command. Its lines must not be wrapped, so that each can be copied."""
    lines = EXAMPLES[command]
    heading = "Examples:" if len(lines) > 1 else "Example:"
    return "\n  ".join([f"{summary}\n\n{heading}", *lines])
