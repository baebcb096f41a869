"""The flags that several commands share, each declared once."""

from typing import Any

_ROOTS = "one subset's folder or a whole dataset; several with commas between them"

FLAGS: dict[str, dict[str, Any]] = {
    "template": {"nargs": "?", "metavar": "TEMPLATE", "help": "A template's id, name or path."},
    "--task": {"help": "A task type, such as classification or detection. Default: detected from the data."},
    "--train-type": {
        "metavar": "TYPE",
        "help": "Incremental (the default), Semisupervised, Selfsupervised or, for SAM, Zeroshot.",
    },
    "--train-data-roots": {"metavar": "DIR", "help": f"Training data: {_ROOTS}."},
    "--val-data-roots": {"metavar": "DIR", "help": "Validation data. Default: the dataset's own, else a seeded split."},
    "--test-data-roots": {"metavar": "DIR", "help": f"Test data: {_ROOTS}."},
    "--train-ann-files": {"metavar": "FILE", "help": "COCO annotations to use for training."},
    "--val-ann-files": {"metavar": "FILE", "help": "COCO annotations to use for validation."},
    "--test-ann-files": {"metavar": "FILE", "help": "COCO annotations to use for testing."},
    "--unlabeled-data-roots": {"metavar": "DIR", "help": "Folders of unlabelled images, to learn from as well."},
    "--unlabeled-file-list": {"metavar": "FILE", "help": "Use only the unlabelled images that this names, one a line."},
    "--gpus": {"metavar": "0,1", "help": "One rank on each of these GPUs. Default: the first, if any."},
    "--processes": {"type": int, "metavar": "N", "help": "Train in N CPU ranks."},
    "--data": {"metavar": "FILE", "help": "A data.yaml that names the data roots."},
    "--load-weights": {
        "metavar": "PATH",
        "help": "A .pth, .xml, .onnx or .zip file, or a command's output; also a URL.",
    },
    "--input": {"also": ["-i"], "required": True, "metavar": "PATH", "help": "An image, a folder or a video."},
    "--output": {"also": ["-o"], "metavar": "DIR", "help": "Where to write. Default: a dated folder under outputs/."},
    "--workspace": {"metavar": "DIR", "help": "The workspace. Default: the current folder, if it is one."},
    "--force": {"action": "store_true", "help": "Replace results that exist already."},
    "--seed": {"type": int, "help": "Seeds the split, the new weights and the augmentation. Default: 0."},
    "--deterministic": {"action": "store_true", "help": "Use only GPU kernels that repeat exactly."},
    "--time-budget": {"metavar": "TIME", "help": "The most time to train for, such as 90s, 10m or 1h30m."},
}

MODEL = ("template", "--load-weights")
TRAINING_DATA = ("--train-data-roots", "--val-data-roots", "--train-ann-files", "--val-ann-files")
UNLABELED_DATA = ("--unlabeled-data-roots", "--unlabeled-file-list")
RESULTS = ("--output", "--workspace", "--force", "params")
