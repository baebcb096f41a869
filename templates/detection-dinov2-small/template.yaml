format_version: 2
model_template_id: detection-dinov2-small
name: Detector-DINOv2-S
task_type: DETECTION
model_category: BALANCE
weights_licence: Apache-2.0
summary: Finds boxes. Its weights are free of ImageNet's terms.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.detection.task.DetectionTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.parameters.DetectorParameters
hyper_parameters:
  model: {backbone: facebook/dinov2-small, input_scale: 320, trainable_fraction: 0.35}
  learning_parameters:
    # The frozen features are good, so a CPU spends its budget on views for the head, unless the data is very small.
    use_muon: true
    head_int8: true
    head_preview: 0.25
    head_views: 8
    head_plain_view: false  # it has few objects, which the head would memorise
    head_steps: 1000
    head_batch_size: 4
    head_learning_rate: 0.008
    megapixels: 70
    min_epochs: 1
    num_iters: 30
    batch_size: 4
    learning_rate: 0.0005
    backbone_rate_factor: 0.05
    early_stop_patience: 10
  augmentation: {mosaic: 0.7}
  tiling_parameters: {object_tile_ratio: 0.06}
  pot_parameters: {stat_subset_size: 40}  # calibration runs the large network several times on each
