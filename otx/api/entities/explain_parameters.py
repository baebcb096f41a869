"""What a host passes to `explain`."""

from dataclasses import dataclass

from otx.api.entities.train_parameters import UpdateProgressCallback, default_progress_callback


@dataclass
class ExplainParameters:
    update_progress: UpdateProgressCallback = default_progress_callback
    explainer: str = ""
    process_saliency_maps: bool = False
    explain_predicted_classes: bool = True
