"""Every template against the contract.

Each task class takes all of it on a tiny network. Templates that add only a backbone and defaults train and export
their own architecture from random weights; with OTX_WHOLE_CONTRACT=1 they take all of it too.
"""

import os

from otx.api.templates import installed_templates
from otx.testing.contract import TaskContract, TrainsAndExports
from tests.support import tiny_backbone

ON_A_TINY_NETWORK = [
    "classification-resnet18",
    "detection-resnet18",
    "rotated-resnet18",
    "instance-resnet18",
    "segmentation-resnet18",
]
IN_TESTS_OF_THEIR_BACKEND = [
    "detection-detr-resnet50",
    "detection-dfine-small",
    "detection-mmdet-atss",
    "detection-mmdet-yolox",
]
WHOLE = bool(os.environ.get("OTX_WHOLE_CONTRACT"))
FROM_SCRATCH = {
    "model.pretrained": False,
    "model.input_scale": 64,
    "learning_parameters.num_iters": 2 if WHOLE else 1,
    "learning_parameters.batch_size": 6,
}

for template_id in (template.model_template_id for template in installed_templates()):
    if template_id in ON_A_TINY_NETWORK:
        base, params = TaskContract, tiny_backbone()
    elif template_id not in IN_TESTS_OF_THEIR_BACKEND:
        base, params = TaskContract if WHOLE else TrainsAndExports, FROM_SCRATCH
    else:
        continue
    name = "Test" + template_id.title().replace("-", "")
    globals()[name] = type(name, (base,), {"template": template_id, "params": params})
