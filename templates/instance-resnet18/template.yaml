format_version: 2
model_template_id: instance-resnet18
name: Instance-ResNet-18
stands_in_for:
  - MaskRCNN-EfficientNetB2B
  - Custom_Counting_Instance_Segmentation_MaskRCNN_EfficientNetB2B
task_type: INSTANCE_SEGMENTATION
model_category: SPEED
weights_licence: BSD-3-Clause, but ImageNet's non-commercial terms may apply
summary: Finds a mask for each object with a small and fast network.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.detection.task.InstanceSegmentationTask
  pipeline: otx.algorithms.detection.instance_pipeline.InstancePipeline
  parameters: otx.algorithms.detection.parameters.DetectorParameters
hyper_parameters:
  model: {backbone: resnet18.tv_in1k, input_scale: 320, trainable_fraction: 0.6}
  learning_parameters:
    num_iters: 30
    megapixels: 200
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
