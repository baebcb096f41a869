"""The migrations of templates and checkpoints that an earlier release stored."""

from typing import Any

# The start of a dotted path then, and what follows "otx.algorithms." in its place now.
_MOVED = {
    "otx.runtime.actions.": "action.pipeline.",
    "otx.runtime.anomaly.": "anomaly.pipeline.",
    "otx.runtime.classification.": "classification.pipeline.",
    "otx.runtime.embedding.": "self_supervised.pipeline.",
    "otx.runtime.objects.detection.": "detection.pipeline.",
    "otx.runtime.objects.instances.": "detection.instance_pipeline.",
    "otx.runtime.objects.rotated.": "detection.rotated_pipeline.",
    "otx.runtime.prompting.": "visual_prompting.pipeline.",
    "otx.runtime.segmentation.": "segmentation.pipeline.",
    "otx.algorithms.prompting.": "visual_prompting.",
    "otx.algorithms.classification.parameters.Action": "action.parameters.Action",
    "otx.algorithms.classification.task.Action": "action.task.Action",
    "otx.algorithms.detection.parameters.Action": "action.parameters.Action",
    "otx.algorithms.detection.task.Action": "action.task.Action",
    "otx.algorithms.detection.borrowed_parameters.": "detection.backends.parameters.",
    "otx.algorithms.detection.mmdet_": "detection.backends.mmdet_",
    "otx.algorithms.detection.transformers_": "detection.backends.transformers_",
}
_RENAMED_IN_VERSION_2 = {
    "best_merit": "best_score",
    "stale_epochs": "epochs_without_improvement",
    "tuning_steps": "fine_tune_steps",
    "tuning_began": "fine_tune_began",
    "is_remembering": "uses_replay",
}


def migrate_class_path(class_path: str) -> str:
    for old, new in _MOVED.items():
        if class_path.startswith(old):
            return f"otx.algorithms.{new}{class_path.removeprefix(old)}"
    return class_path


def migrate_checkpoint_v1(run: dict[str, Any]) -> dict[str, Any]:
    run["state"] = {_RENAMED_IN_VERSION_2.get(name, name): value for name, value in run["state"].items()}
    tuning = run.pop("tuning")
    run["fine_tuning"] = None
    if tuning:
        run["fine_tuning"] = {"optimizer": tuning["stepper"] | {"momenta": {}}, "ema": tuning["average"]}
    return run
