"""The mmdet templates beside the default detector: python -m benchmarks.mmdet_templates OUTPUT

Run it in the mmdet environment. Its torch trains without bfloat16, so for the stricter limit on time, first run the
suite into the same OUTPUT in the usual environment: the default's results are then taken from there.
"""

import sys
from pathlib import Path

from benchmarks.harness import Targets
from benchmarks.suite import run_set

TEMPLATES, SETS = ("detection-mmdet-atss", "detection-mmdet-yolox"), ("chess", "cards")
MOST_LOSS, MOST_TIME = 0.05, 2  # of INT8 mAP, and times the default's CPU time


def main(folder: Path) -> None:
    targets = Targets()
    for name in SETS:
        default = run_set(folder / name, "detection", name, "test", (), quantizes=True)
        for template in TEMPLATES:
            own = run_set(folder / template / name, "detection", name, "test", [template], quantizes=True)
            title = f"{template} on {name}"
            targets.at_least(f"{title}: mAP", own["scores"]["mAP"], default["scores"]["mAP"] - MOST_LOSS)
            for figure, stage in (("train_cpu_seconds", "of training"), ("cpu_seconds", "to INT8")):
                targets.at_most(f"{title}: CPU seconds {stage}", own[figure], MOST_TIME * default[figure])
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
