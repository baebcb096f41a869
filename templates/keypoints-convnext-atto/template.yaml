format_version: 2
model_template_id: keypoints-convnext-atto
name: Keypoints-ConvNeXt-Atto
task_type: KEYPOINT_DETECTION
model_category: SPEED
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Finds named points on each object with a very small and fast network.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.keypoints.task.KeypointTask
  pipeline: otx.algorithms.keypoints.pipeline.KeypointPipeline
  parameters: otx.algorithms.keypoints.parameters.KeypointParameters
hyper_parameters:
  model: {backbone: convnext_atto.d2_in1k, input_scale: 320, trainable_fraction: 0.6}
  learning_parameters:
    use_muon: true
    head_views: 2
    head_steps: 300
    head_batch_size: 4
    head_learning_rate: 0.008
    megapixels: 320
    num_iters: 15
    batch_size: 4
    learning_rate: 0.0015
    backbone_rate_factor: 0.3
    early_stop_patience: 10  # fine-tuning gains most as its step shrinks
  augmentation: {mosaic: 0.7}
  tiling_parameters: {object_tile_ratio: 0.06}
