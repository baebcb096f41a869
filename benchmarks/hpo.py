"""What `--enable-hpo` gains, on the test split: python -m benchmarks.hpo OUTPUT [PART ...]

OTX_SEEDS and OTX_SETS name other seeds and fewer sets, and OTX_EFFORT another effort for the detectors.
"""

import os
import shutil
from pathlib import Path
from statistics import mean

import otx
from benchmarks.few_labels import CLASSIFICATION_SETS, SCORED, Figures, drawn, link, main_score, over_seeds
from benchmarks.harness import DATA, Targets, run_parts
from benchmarks.suite import SUITES
from otx.algorithms.latency import INPUT_SCALE
from otx.api.entities.task_type import TaskType
from otx.api.templates import default_template
from otx.experiments.run.inputs import list_rivals
from otx.experiments.tuning.training import LARGER_INPUT

_IMAGES_A_CLASS = 8
_DETECTION_SETS = [name for name in SUITES["detection"][1] if name in os.environ.get("OTX_SETS", name).split(",")]


def draw_few(data: Path, sample: Path, seed: int) -> Path:
    """Eight training images of each class. The validation split stays whole."""
    link(data.glob("val/*/*"), data, sample)
    for folder in (data / "train").iterdir():
        link(drawn(sorted(folder.iterdir()), _IMAGES_A_CLASS, seed), data, sample)
    return sample


def few_images(output: Path, targets: Targets) -> None:
    def measure(output: Path, seed: int) -> Figures:
        figures: Figures = {}
        for name in CLASSIFICATION_SETS:
            given = {"train_data_roots": draw_few(DATA / name, output / name / "data", seed), "seed": seed}
            searched = otx.train(output=output / name / "searched", enable_hpo=True, **given)
            before = after = main_score(searched, DATA / name / SCORED)
            if searched.metrics["hpo"]["best_trial"] != 0:  # the first trial has the defaults
                before = main_score(otx.train(output=output / name / "default", **given), DATA / name / SCORED)
            figures |= {f"{name}, default": before, f"{name}, gain": after - before}
        return figures | {"gain": mean(figures[f"{name}, gain"] for name in CLASSIFICATION_SETS)}

    over_seeds(output, targets, measure, gain=0.02)


def wrong_rate(output: Path, targets: Targets) -> None:
    """The learning rate is 100 times the template's. A head warm-up would hide that, as its model is kept."""

    def measure(output: Path, seed: int) -> Figures:
        params = {"learning_parameters.head_steps": 0, "learning_parameters.input_size": 128}
        given = {"train_data_roots": draw_few(DATA / "beans", output / "data", seed), "seed": seed, "params": params}
        runs = {"right": {}, "wrong": {"lr": 0.1}, "searched": {"lr": 0.1, "enable_hpo": True}}
        scores = {
            name: main_score(
                otx.train("classification-convnext-atto", output=output / name, epochs=10, **given, **options),
                DATA / "beans" / SCORED,
            )
            for name, options in runs.items()
        }
        return scores | {"gain": scores["searched"] - scores["wrong"], "gap": scores["searched"] - scores["right"]}

    over_seeds(output, targets, measure, gain=0.2, gap=-0.02)


def detection(output: Path, targets: Targets) -> None:
    """Against hindsight: each template that a search may choose is also trained alone, at both input sizes."""
    shutil.rmtree(output, ignore_errors=True)
    default, gaps = default_template(TaskType.DETECTION, "CPU"), []
    for name in _DETECTION_SETS:
        given = {"train_data_roots": DATA / name, "effort": os.environ.get("OTX_EFFORT")}
        searched = otx.train(output=output / name / "searched", enable_hpo=True, **given)
        score, search, alone = main_score(searched, DATA / name), searched.metrics["hpo"], {}
        for template in (default, *list_rivals(default)):
            for factor in (1, LARGER_INPUT):
                scale = round(factor * template.default_settings().model.input_scale)
                model = f"{template.model_template_id}-{scale}"
                run = otx.train(
                    template.model_template_id, output=output / name / model, params={INPUT_SCALE: scale}, **given
                )
                alone[model] = main_score(run, DATA / name)
                targets.note(f"{name}: {model}", alone[model])
        targets.at_least(f"{name}: the search, over the default", score - next(iter(alone.values())), -0.01)
        targets.note(f"{name}: the search, in plain trainings", search["seconds"] / search["training_seconds"])
        gaps.append(score - max(alone.values()))
    targets.at_least("detection: the search, over the best in hindsight", mean(gaps), -0.005)


if __name__ == "__main__":
    run_parts(few_images, wrong_rate, detection)
