"""Every template against the contract.

Each task class and pipeline takes all of it on a tiny network. Templates that add only a backbone, defaults or another
pairing of the two train and export from random weights; the largest of those, and the two-rank test where
another covers the same learner, are left to `tox -e contract`, in which every template takes all of it.
"""

import os

import pytest

from otx.api.templates import installed_templates
from otx.testing.contract import TaskContract, TrainsAndExports
from tests.support import tiny_backbone, tiny_sam

ON_A_TINY_NETWORK = [
    "classification-resnet18",
    "detection-resnet18",
    "rotated-resnet18",
    "instance-resnet18",
    "segmentation-resnet18",
    "anomaly-classification-stfpm",
    "anomaly-detection-padim",
    "anomaly-segmentation-patchcore",
    "action-classification-resnet18",
    "action-detection-resnet18",
    "prompting-sam2-tiny",
    "prompting-sam2-zero-shot",
]
IN_TESTS_OF_THEIR_OWN = [
    "backbone-self-supervised",
    "detection-detr-resnet50",
    "detection-dfine-small",
    "detection-mmdet-atss",
    "detection-mmdet-yolox",
]
LARGEST = [
    "classification-dinov2-base",
    "classification-efficientnetv2-s",
    "instance-resnet50",
    "rotated-resnet50",
    "action-detection-r2plus1d",
]
ON_TWO_RANKS_ELSEWHERE = [
    "classification-resnet18",
    "detection-resnet18",
    "rotated-resnet18",
    "segmentation-resnet18",
    "action-classification-resnet18",
]
WHOLE = bool(os.environ.get("OTX_WHOLE_CONTRACT"))
FROM_SCRATCH = {
    "model.pretrained": False,
    "model.input_scale": 64,
    "learning_parameters.num_iters": 2 if WHOLE else 1,
    "learning_parameters.batch_size": 6,
}


def quick_parameters(template_id):
    if template_id.startswith("prompting"):
        return tiny_sam()
    short_clips = {"model.clip_length": 4} if template_id.startswith("action") else {}
    is_tiny = template_id in ON_A_TINY_NETWORK or template_id.startswith("anomaly")
    return (tiny_backbone() if is_tiny else FROM_SCRATCH) | short_clips


for template_id in (template.model_template_id for template in installed_templates()):
    if template_id not in IN_TESTS_OF_THEIR_OWN:
        base = TaskContract if WHOLE or template_id in ON_A_TINY_NETWORK else TrainsAndExports
        name = "Test" + template_id.title().replace("-", "")
        members = {"template": template_id, "params": quick_parameters(template_id)}
        if template_id in ON_TWO_RANKS_ELSEWHERE and not WHOLE:
            members["test_two_ranks_validate_as_one_process_does"] = None
        if template_id in LARGEST:
            members["pytestmark"] = pytest.mark.skipif(not WHOLE, reason="left to `tox -e contract`")
        globals()[name] = type(name, (base,), members)
