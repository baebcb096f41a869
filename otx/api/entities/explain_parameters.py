"""What a host passes to `explain`."""

from dataclasses import dataclass

from otx.api.entities.train_parameters import UpdateProgressCallback, do_nothing


@dataclass
class ExplainParameters:
    update_progress: UpdateProgressCallback = do_nothing
    explainer: str = ""
    process_saliency_maps: bool = False
    explain_predicted_classes: bool = True
