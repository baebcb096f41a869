"""Two ranks on two cores beside one rank on one: python -m benchmarks.scaling OUTPUT"""

import os
from pathlib import Path

from benchmarks.harness import DATA, Targets, otx, run_parts


def speed(folder: Path, targets: Targets) -> None:
    """A whole fine-tuning epoch of ResNet-18 with its defaults, validation and the checkpoint included."""
    cores, seconds = sorted(os.sched_getaffinity(0)), {}
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    os.environ["OMP_NUM_THREADS"] = "1"
    for count in (1, 2):
        os.sched_setaffinity(0, cores[:count])
        words = ("ResNet-18", "--train-data-roots", DATA / "trashnet", "--processes", count)
        run = otx("train", folder / str(count), *words, "params", "--learning_parameters.num_iters", 2)
        head, tuned = run.read("metrics.json")["epochs"]
        seconds[count] = tuned["seconds"] - head["seconds"]
        targets.note(f"{count} on {count} cores: seconds for a fine-tuning epoch", seconds[count])
        targets.note(f"{count} on {count} cores: seconds for the whole command", run.seconds)
    os.sched_setaffinity(0, cores)
    targets.at_least("two ranks: speed of fine-tuning over one rank's", seconds[1] / seconds[2], 1.6)


if __name__ == "__main__":
    run_parts(speed)
