"""What a host passes to `infer`."""

from dataclasses import dataclass

from otx.api.entities.train_parameters import UpdateProgressCallback, default_progress_callback


@dataclass
class InferenceParameters:
    is_evaluation: bool = False  # true lets the task skip saliency maps and feature vectors
    update_progress: UpdateProgressCallback = default_progress_callback
    explainer: str = ""
    process_saliency_maps: bool = False
    explain_predicted_classes: bool = True
    enable_async_inference: bool = True
