"""Every template against the contract.

Each task's default template, and each task class that no default has, takes it on a tiny network. Two templates train
and export a network of another kind from random weights. The other templates, and the tests whose code another
template covers, are left to `tox -e contract`, in which every template takes all of it.
"""

from otx.api.templates import installed_templates
from otx.testing.contract import TaskContract, TrainsAndExports
from tests.support import WHOLE_CONTRACT, tiny_backbone, tiny_sam, whole_contract_only

ON_A_TINY_NETWORK = [  # each task class and pipeline once, for the tests that go through all of them
    "classification-resnet18",
    "detection-resnet18",
    "rotated-resnet18",
    "instance-resnet18",
    "keypoints-convnext-atto",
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
DEFAULTS = [template.model_template_id for template in installed_templates() if template.is_default_for_task]
IN_EACH_COMMIT = [*DEFAULTS, "anomaly-classification-stfpm", "anomaly-detection-padim", "prompting-sam2-zero-shot"]
FOR_THEIR_BACKBONE = ["classification-mobilenetv3-large", "instance-dinov2-small"]
SAME_METHOD = ["anomaly-classification-dinov2-small", "anomaly-detection-dinov2-small"]  # as that of segmentation
# Tests that only `tox -e contract` runs for these templates, because another test covers their code.
COVERED_ELSEWHERE = {
    "test_two_ranks_validate_as_one_process_does": [
        *SAME_METHOD,
        "classification-dinov2-small",
        "detection-convnext-tiny",
        "rotated-convnext-tiny",
        "instance-convnext-tiny",
        "keypoints-convnext-tiny",
        "segmentation-dinov2-small",
        "anomaly-classification-stfpm",
        "action-classification-resnet18",
        "action-detection-resnet18",
        "prompting-sam2-zero-shot",
    ],
    "test_other_exports_give_the_answers_of_torch": [
        *SAME_METHOD,
        "detection-convnext-tiny",
        "keypoints-convnext-tiny",
        "anomaly-classification-stfpm",
        "action-detection-resnet18",
        "prompting-sam2-zero-shot",
    ],
    "test_model_api_opens_the_export_without_arguments": [
        *SAME_METHOD,
        "keypoints-convnext-tiny",
        "action-detection-resnet18",
        "prompting-sam2-zero-shot",
    ],
    "test_int8_keeps_within_the_allowed_drop": [*SAME_METHOD, "detection-convnext-tiny", "prompting-sam2-zero-shot"],
    "test_a_host_trains_stores_exports_and_scores_through_entities": [*SAME_METHOD, "detection-convnext-tiny"],
}
FROM_SCRATCH = {
    "model.pretrained": False,
    "model.input_scale": 64,
    "learning_parameters.num_iters": 2 if WHOLE_CONTRACT else 1,
    "learning_parameters.batch_size": 6,
}


def quick_parameters(template_id):
    if template_id.startswith("prompting"):
        return tiny_sam()
    short_clips = {"model.clip_length": 4} if template_id.startswith("action") else {}
    is_tiny = template_id in ON_A_TINY_NETWORK or template_id.startswith("anomaly")
    is_tiny |= template_id in DEFAULTS and not WHOLE_CONTRACT
    return (tiny_backbone() if is_tiny else FROM_SCRATCH) | short_clips


for template_id in (template.model_template_id for template in installed_templates()):
    if template_id not in IN_TESTS_OF_THEIR_OWN:
        base = TaskContract if WHOLE_CONTRACT or template_id in IN_EACH_COMMIT else TrainsAndExports
        name = "Test" + template_id.title().replace("-", "")
        members = {"template": template_id, "params": quick_parameters(template_id)}
        if not WHOLE_CONTRACT:
            members |= {test: None for test, templates in COVERED_ELSEWHERE.items() if template_id in templates}
        if template_id not in IN_EACH_COMMIT + FOR_THEIR_BACKBONE:
            members["pytestmark"] = whole_contract_only
        globals()[name] = type(name, (base,), members)
