format_version: 2
model_template_id: detection-mmdet-atss
name: mmdet-ATSS
task_type: DETECTION
model_category: OTHER
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: The neck and head of mmdet's ATSS on ConvNeXt-T. A CPU can train it. Needs the mmdet environment.
capabilities: [compute_representations]
extra: mmdet
entrypoints:
  base: otx.algorithms.detection.backends.mmdet_detector.MMDetTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.backends.parameters.MMDetParameters
hyper_parameters:
  model:
    {config: atss/atss_r50_fpn_1x_coco.py, backbone: convnext_tiny.fb_in22k, input_scale: 320,
     trainable_fraction: 0.35}
  learning_parameters:
    # As in detection-convnext-tiny, a CPU spends its budget on fitting the neck and head to cached views.
    use_muon: true
    head_int8: true
    head_preview: 0.25
    head_views: 8
    head_steps: 1000
    head_batch_size: 4
    head_learning_rate: 0.008
    megapixels: 70
    min_epochs: 1
    num_iters: 30
    batch_size: 4
    learning_rate: 0.0005
    early_stop_patience: 10
  augmentation: {mosaic: 0.7}
  tiling_parameters: {object_tile_ratio: 0.06}
  pot_parameters: {stat_subset_size: 40}  # calibration runs the large network several times on each
