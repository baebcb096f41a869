format_version: 2
model_template_id: classification-convnext-atto
name: ConvNeXt-Atto
task_type: CLASSIFICATION
model_category: SPEED
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Very small and fast.
capabilities: [compute_representations, compute_uncertainty_score]
entrypoints:
  base: otx.algorithms.classification.task.ClassificationTask
  pipeline: otx.algorithms.classification.pipeline.ClassificationPipeline
  parameters: otx.algorithms.classification.parameters.ClassificationParameters
hyper_parameters:
  model: {backbone: convnext_atto.d2_in1k, trainable_fraction: 0.6}
  learning_parameters:
    use_muon: true
    learning_rate: 0.001
    backbone_rate_factor: 0.4
    megapixels: 250
    early_stop_patience: 6
