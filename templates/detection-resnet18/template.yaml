format_version: 2
model_template_id: detection-resnet18
name: Detector-ResNet-18
stands_in_for:
  - SSD
  - Custom_Object_Detection_Gen3_SSD
task_type: DETECTION
model_category: SPEED
model_status: DEPRECATED  # Detector-ConvNeXt-Atto is more accurate, smaller and faster
weights_licence: BSD-3-Clause, but ImageNet's non-commercial terms may apply
summary: Finds boxes with a small network of plain convolutions.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.detection.task.DetectionTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.parameters.DetectorParameters
hyper_parameters:
  # torchvision's weights give a fitted head a far higher mAP than timm's `a1` weights do.
  model: {backbone: resnet18.tv_in1k, input_scale: 320, trainable_fraction: 0.6}
  learning_parameters:
    num_iters: 30
    megapixels: 260
    batch_size: 4
    learning_rate: 0.0015
    backbone_rate_factor: 0.1
    early_stop_patience: 10  # fine-tuning first falls behind the fitted head, and gains as its step shrinks
    head_views: 2
    head_steps: 300
    head_batch_size: 4
    head_learning_rate: 0.008
  augmentation: {mosaic: 0.7}
  tiling_parameters: {object_tile_ratio: 0.06}
