format_version: 2
model_template_id: classification-resnet18
name: ResNet-18
task_type: CLASSIFICATION
model_category: SPEED
model_status: DEPRECATED  # ConvNeXt-Atto is more accurate, a third of the size, and no slower
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Quick to train and to run on any CPU.
capabilities: [compute_representations, compute_uncertainty_score]
entrypoints:
  base: otx.algorithms.classification.task.ClassificationTask
  pipeline: otx.algorithms.classification.pipeline.ClassificationPipeline
  parameters: otx.algorithms.classification.parameters.ClassificationParameters
hyper_parameters:
  model: {backbone: resnet18.a1_in1k}
  learning_parameters: {backbone_rate_factor: 1.0}  # these weights are ten times the usual size
