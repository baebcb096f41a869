"""Each task's default on all of its datasets, from the folder to INT8: python -m benchmarks.suite OUTPUT [TASK ...]

A set that is finished in OUTPUT is not run again, so the suite can be stopped and continued.
With `--baseline`, it also prints the ratios of time and score to another release's, in one run on this machine.
With `--thorough`, it prints what that effort gains on each set, and at what cost.
`--avx2` makes a newer CPU train as an ordinary one does, without VNNI or bfloat16. It cannot limit OpenVINO's FP32
products, so there it understates INT8's speed-up.
Choose defaults with `--split val`. The test split is for the final figures, and scores the same models.
"""

import argparse
import json
import os
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from statistics import mean

from benchmarks.harness import DATA, Targets, otx, score

# The task, and its sets with the metric that is compared.
SUITES = {
    "classification": ("Accuracy", ["trashnet", "grocery", "beans"]),
    "detection": ("mAP", ["bccd", "cards", "chess", "aquarium", "pores"]),
    "instance_segmentation": ("mAP", ["nuclei", "facades"]),
    "segmentation": ("mIoU", ["dubai_aerial", "clothing"]),
    "anomaly_segmentation": ("image_AUROC", ["ball_screw", "marble"]),
}
LEAST_MEAN = {
    "classification": 0.94,
    "detection": 0.508,  # 0.02 above that of 0.2.0
    "instance_segmentation": 0.382,
    "segmentation": 0.682,
    "anomaly_segmentation": 0.995,
}
LEAST_OF_A_SET = {"grocery": ("Accuracy", 0.9), "cards": ("AP50", 0.92), "aquarium": ("AP50", 0.5)}
MOST_SIZE_RATIO, LEAST_SPEED_UP = 0.3, 1.6
# Beside the baseline: shares of its training's CPU time, and what that may cost.
MOST_TIME, MOST_LOSS, MOST_FAST_TIME, MOST_FAST_LOSS = 0.5, 0.005, 0.25, 0.05
MOST_SECONDS, MOST_ANOMALY_SECONDS, FIRST_CLASSIFIER_SECONDS = 900, 180, 90
MOST_THOROUGH_TIME, LEAST_THOROUGH_GAIN, LEAST_AQUARIUM_GAIN = 6, 0.05, 0.08
HARD_SETS = ("aquarium", "cards", "facades")  # on whose mean the thorough effort is judged
RESULT_FILE = "result.json"
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def run_set(folder: Path, task: str, name: str, split: str, words: Sequence[str], quantizes: bool) -> dict:
    """Train, and score the INT8 model, or the trained one."""
    saved = folder / RESULT_FILE
    result = json.loads(saved.read_text()) if saved.is_file() else trained(folder, task, name, words, quantizes)
    saved.write_text(json.dumps(result))
    model = "int8" if quantizes else "train"
    if f"{model} {split}" not in result:
        result[f"{model} {split}"] = score(folder / model, DATA / name, folder / "test")
        saved.write_text(json.dumps(result))
    return result | {"scores": result[f"{model} {split}"]}


def trained(folder: Path, task: str, name: str, words: Sequence[str], quantizes: bool) -> dict:
    data, words = DATA / name, [word.replace("{set}", name) for word in words]
    if AVX2.items() <= os.environ.items() and not task.startswith("anomaly"):  # which trains by no gradient
        words += [*([] if "params" in words else ["params"]), "--learning_parameters.mixed_precision", "false"]
    run = otx("train", folder / "train", "--task", task, "--train-data-roots", data, *words)
    metrics = run.read("metrics.json")
    result = {"seconds": run.seconds, "cpu_seconds": run.cpu_seconds, "train val": metrics["validation"]}
    result["train_cpu_seconds"] = run.cpu_seconds
    result["first_model_seconds"] = metrics["epochs"][0]["seconds"]
    if quantizes:
        export = otx("export", folder / "export", "--load-weights", run.output)
        int8 = otx("optimize", folder / "int8", "--load-weights", export.output, "--train-data-roots", data)
        result["seconds"] += export.seconds + int8.seconds
        result["cpu_seconds"] += export.cpu_seconds + int8.cpu_seconds
        result["optimize"] = int8.read("metrics.json")
        result["int8 val"] = result["optimize"]["after"]["metrics"]
    return result


def judge_against(
    checkout: Path, folder: Path, task: str, results: dict[str, dict], split: str, targets: Targets
) -> None:
    """Train another checkout's default, and ours at the fast effort. All are scored in FP32."""
    metric = SUITES[task][0]
    with chdir(checkout):  # `python -m otx` takes the code in the current folder
        baseline = [run_set(folder / "baseline" / name, task, name, split, (), quantizes=False) for name in results]
    fast = [
        run_set(folder / "fast" / name, task, name, split, ["--effort", "fast"], quantizes=False) for name in results
    ]
    own = [run_set(folder / name, task, name, split, (), quantizes=False) for name in results]
    times, scores = (
        [mean(map(figure, runs)) for runs in (baseline, own, fast)]
        for figure in (lambda run: run["train_cpu_seconds"], lambda run: run["scores"][metric])
    )
    targets.at_most(f"{task}: share of the baseline's time", times[1] / times[0], MOST_TIME)
    targets.at_least(f"{task}: mean {metric}, over the baseline's", scores[1] - scores[0], -MOST_LOSS)
    targets.at_most(f"{task}: fast, share of the baseline's time", times[2] / times[0], MOST_FAST_TIME)
    targets.at_least(f"{task}: fast, mean {metric} over the standard's", scores[2] - scores[1], -MOST_FAST_LOSS)


def judge_thorough(folder: Path, task: str, results: dict[str, dict], split: str, targets: Targets) -> dict[str, float]:
    """Returns each set's gain over the standard effort, in INT8."""
    metric, gains = SUITES[task][0], {}
    for name, standard in results.items():
        own = run_set(folder / "thorough" / name, task, name, split, ["--effort", "thorough"], quantizes=True)
        gains[name] = own["scores"][metric] - standard["scores"][metric]
        ratio = own["train_cpu_seconds"] / standard["train_cpu_seconds"]
        targets.note(f"{name}: thorough, {metric}", own["scores"][metric])
        targets.at_least(f"{name}: thorough, gain", gains[name], 0)
        targets.at_most(f"{name}: thorough, times the standard's time", ratio, MOST_THOROUGH_TIME)
        if name == "aquarium":
            gain = own["scores"]["AP50"] - standard["scores"]["AP50"]
            targets.at_least(f"{name}: thorough, gain in AP50", gain, LEAST_AQUARIUM_GAIN)
    return gains


def judge(task: str, results: dict[str, dict], targets: Targets) -> None:
    metric, names = SUITES[task]
    for name, result in results.items():
        before, after = result["optimize"]["before"], result["optimize"]["after"]
        print(f"{name}: quantized {result['optimize']['recipe']}")
        targets.note(f"{name}: {metric}", result["scores"][metric])
        if name in LEAST_OF_A_SET:
            own_metric, least = LEAST_OF_A_SET[name]
            targets.at_least(f"{name}: {own_metric}", result["scores"][own_metric], least)
        most_seconds = MOST_ANOMALY_SECONDS if task.startswith("anomaly") else MOST_SECONDS
        targets.at_most(f"{name}: seconds, to INT8", result["seconds"], most_seconds)
        targets.note(f"{name}: CPU seconds of training", result["train_cpu_seconds"])
        if task == "classification":
            targets.at_most(
                f"{name}: seconds to a first model", result["first_model_seconds"], FIRST_CLASSIFIER_SECONDS
            )
        targets.note(f"{name}: INT8 MB", after["size_bytes"] / 1e6)
        targets.at_most(f"{name}: its share of FP32", after["size_bytes"] / before["size_bytes"], MOST_SIZE_RATIO)
        targets.note(f"{name}: INT8 ms", after["latency_ms"])
        targets.at_least(f"{name}: speed-up over FP32", before["latency_ms"] / after["latency_ms"], LEAST_SPEED_UP)

    score_mean = mean(result["scores"][metric] for result in results.values())
    if len(results) == len(names):
        targets.at_least(f"{task}: mean {metric}", score_mean, LEAST_MEAN[task])
    else:
        targets.note(f"{task}: mean {metric}", score_mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"Of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--sets", nargs="+", help="Only these datasets.")
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--baseline", type=Path, help="A checkout of 0.2.0, to compare times and scores with.")
    parser.add_argument("--thorough", action="store_true", help="Train at that effort too.")
    parser.add_argument("--avx2", action="store_true", help="Use no VNNI, AVX-512 or bfloat16.")
    parser.add_argument(
        "--train",
        nargs=argparse.REMAINDER,
        default=[],
        help="More words for `otx train`, where {set} is the set's name.",
    )
    options, targets, gains = parser.parse_args(), Targets(), {}
    if options.avx2:
        os.environ.update(AVX2)
    for task in options.tasks or SUITES:
        names = [name for name in SUITES[task][1] if name in (options.sets or [name])]
        folder = options.output.absolute()
        if not names:
            continue
        results = {
            name: run_set(folder / name, task, name, options.split, options.train, quantizes=True) for name in names
        }
        judge(task, results, targets)
        if options.baseline:
            judge_against(options.baseline, folder, task, results, options.split, targets)
        if options.thorough:
            gains |= judge_thorough(folder, task, results, options.split, targets)
    if gains.keys() >= set(HARD_SETS):
        gain = mean(gains[name] for name in HARD_SETS)
        targets.at_least(f"thorough, mean gain on {', '.join(HARD_SETS)}", gain, LEAST_THOROUGH_GAIN)
    targets.finish()


if __name__ == "__main__":
    main()
