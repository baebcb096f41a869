format_version: 2
model_template_id: classification-dinov2-small
name: DINOv2-small
task_type: CLASSIFICATION
model_category: BALANCE
is_default_for_task: true
lighter: classification-convnext-atto
lighter_below: 0.5
weights_licence: Apache-2.0
summary: Accurate from few images, at a size that a CPU can train.
capabilities: [compute_representations, compute_uncertainty_score]
entrypoints:
  base: otx.algorithms.classification.task.ClassificationTask
  pipeline: otx.algorithms.classification.pipeline.ClassificationPipeline
  parameters: otx.algorithms.classification.parameters.ClassificationParameters
hyper_parameters:
  model: {backbone: facebook/dinov2-small, trainable_fraction: 0.35}
  # Dropping patches would allow more epochs in this time, but look-alike classes then lose a fifth of their accuracy.
  learning_parameters: {learning_rate: 0.0002, megapixels: 58, min_epochs: 3}
