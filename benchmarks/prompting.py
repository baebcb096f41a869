"""SAM 2 on nuclei, as published, fine-tuned and zero-shot: python -m benchmarks.prompting OUTPUT [PART ...]"""

import json
from pathlib import Path

from benchmarks.harness import DATA, Targets, otx, run_parts, score

NUCLEI = DATA / "nuclei"
TEMPLATE = "prompting-sam2-tiny"


def write_reference(path: Path) -> tuple[object, ...]:
    """The flags for training on one mask, the first of the first image."""
    content = json.loads((NUCLEI / "annotations" / "instances_train.json").read_text())
    mask = content["annotations"][0]
    image = next(image for image in content["images"] if image["id"] == mask["image_id"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | {"images": [image], "annotations": [mask]}))
    return "--train-data-roots", NUCLEI / "images" / "train", "--train-ann-files", path


def fine_tuning(output: Path, targets: Targets) -> None:
    reference = write_reference(output / "reference.json")
    plain = otx("train", output / "plain", TEMPLATE, *reference, "params", "--model.trainable_decoder", False)
    tuned = otx("train", output / "tuned", TEMPLATE, "--train-data-roots", NUCLEI)
    targets.note("training, seconds", tuned.seconds)
    targets.note("training, peak GB", tuned.peak_gb)
    for prompt in ("Box", "Point"):
        words = ("params", "--postprocessing.prompt_type", prompt)
        before, after = (score(run.output, NUCLEI, run.output / prompt, *words) for run in (plain, tuned))
        for metric in ("Dice", "object_Dice"):
            targets.note(f"{prompt}: test {metric} as published", before[metric])
            targets.at_least(f"{prompt}: test {metric} fine-tuned", after[metric], before[metric])


def zero_shot(output: Path, targets: Targets) -> None:
    run = otx("train", output / "train", "prompting-sam2-zero-shot", *write_reference(output / "reference.json"))
    for metric, value in score(run.output, NUCLEI, output / "test").items():
        targets.note(f"from one mask: test {metric}", value)


if __name__ == "__main__":
    run_parts(fine_tuning, zero_shot)
