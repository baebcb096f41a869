format_version: 2
model_template_id: classification-dinov2-base
name: DINOv2-base
task_type: CLASSIFICATION
model_category: ACCURACY
weights_licence: Apache-2.0
summary: The largest classifier; fine-tuning it needs a GPU.
capabilities: [compute_representations, compute_uncertainty_score]
entrypoints:
  base: otx.algorithms.classification.task.ClassificationTask
  pipeline: otx.algorithms.classification.pipeline.ClassificationPipeline
  parameters: otx.algorithms.classification.parameters.ClassificationParameters
hyper_parameters:
  model: {backbone: facebook/dinov2-base}
  learning_parameters: {learning_rate: 0.0002, backbone_rate_factor: 0.05, num_iters: 20}
