format_version: 2
model_template_id: segmentation-resnet18
name: FPN-ResNet-18
stands_in_for:
  - Lite-HRNet-18-mod2
  - Lite-HRNet-s-mod2
  - Lite-HRNet-18
  - Custom_Semantic_Segmentation_Lite-HRNet-18-mod2_OCR
  - Custom_Semantic_Segmentation_Lite-HRNet-s-mod2_OCR
  - Custom_Semantic_Segmentation_Lite-HRNet-18_OCR
task_type: SEGMENTATION
model_category: SPEED
model_status: DEPRECATED  # FPN-ConvNeXt-Atto is more accurate, smaller and faster
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: A light feature pyramid on ResNet-18. Quick to train and to run on any CPU.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.segmentation.task.SegmentationTask
  pipeline: otx.algorithms.segmentation.pipeline.SegmentationPipeline
  parameters: otx.algorithms.segmentation.parameters.SegmentationParameters
hyper_parameters:
  model: {backbone: resnet18.a1_in1k, trainable_fraction: 0.5}
  learning_parameters:
    head_views: 2
    head_steps: 400
    head_learning_rate: 0.004
    num_iters: 11
    learning_rate: 0.001
    backbone_rate_factor: 1.5
