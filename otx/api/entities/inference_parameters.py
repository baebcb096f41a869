"""What a host passes to `infer`."""

import logging
from dataclasses import dataclass

from otx.api.entities.train_parameters import UpdateProgressCallback, do_nothing

logger = logging.getLogger(__name__)


@dataclass
class InferenceParameters:
    is_evaluation: bool = False  # true lets the task skip saliency maps and feature vectors
    update_progress: UpdateProgressCallback = do_nothing
    explainer: str = ""
    process_saliency_maps: bool = False
    explain_predicted_classes: bool = True
    enable_async_inference: bool = True

    def __post_init__(self) -> None:
        if not self.enable_async_inference:
            logger.warning("enable_async_inference of OTX 1.6 has no effect here.")
