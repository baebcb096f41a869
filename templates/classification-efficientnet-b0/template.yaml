format_version: 2
model_template_id: classification-efficientnet-b0
name: EfficientNet-B0
aliases: [Custom_Image_Classification_EfficinetNet-B0, Custom_Image_Classification_EfficientNet-B0]
task_type: CLASSIFICATION
model_category: OTHER
model_status: DEPRECATED  # ConvNeXt-Atto is more accurate, smaller and faster
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: The default backbone of OTX 1.6.
capabilities: [compute_representations, compute_uncertainty_score]
entrypoints:
  base: otx.algorithms.classification.task.ClassificationTask
  pipeline: otx.algorithms.classification.pipeline.ClassificationPipeline
  parameters: otx.algorithms.classification.parameters.ClassificationParameters
hyper_parameters:
  model: {backbone: efficientnet_b0.ra_in1k}
  learning_parameters: {num_iters: 20}
