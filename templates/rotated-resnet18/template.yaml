format_version: 2
model_template_id: rotated-resnet18
name: Rotated-ResNet-18
stands_in_for:
  - Custom_Rotated_Detection_via_Instance_Segmentation_MaskRCNN_EfficientNetB2B
task_type: ROTATED_DETECTION
model_category: SPEED
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Finds rotated boxes, and trains in minutes on a CPU.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.detection.task.RotatedDetectionTask
  pipeline: otx.algorithms.detection.rotated_pipeline.RotatedPipeline
  parameters: otx.algorithms.detection.parameters.DetectorParameters
hyper_parameters:
  model: {input_scale: 320, trainable_fraction: 0.6}
  learning_parameters:
    num_iters: 9
    batch_size: 4
    learning_rate: 0.0015
    # The a1 weights are ten times the usual size, and so is their step. With another backbone, use about 0.1.
    backbone_rate_factor: 1.0
    early_stop_patience: 5  # fine-tuning first falls behind the fitted head, and gains as its step shrinks
    head_steps: 300
    head_batch_size: 4
    head_learning_rate: 0.008
  tiling_parameters: {object_tile_ratio: 0.06}
  augmentation: {vertical_flip: true, max_rotation: 30}
