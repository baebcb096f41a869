format_version: 2
model_template_id: segmentation-dinov2-small
name: FPN-DINOv2-small
stands_in_for:
  - Lite-HRNet-x-mod3
  - SegNext-t
  - SegNext-s
  - SegNext-B
  - Custom_Semantic_Segmentation_Lite-HRNet-x-mod3_OCR
  - Custom_Semantic_Segmentation_SegNext_t
  - Custom_Semantic_Segmentation_SegNext_s
  - Custom_Semantic_Segmentation_SegNext_B
task_type: SEGMENTATION
model_category: ACCURACY
is_default_for_task: true
lighter: segmentation-convnext-atto
lighter_below: 0.6
weights_licence: Apache-2.0
summary: A light feature pyramid on DINOv2. Accurate from few images, and a CPU can train it.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.segmentation.task.SegmentationTask
  pipeline: otx.algorithms.segmentation.pipeline.SegmentationPipeline
  parameters: otx.algorithms.segmentation.parameters.SegmentationParameters
hyper_parameters:
  model: {backbone: facebook/dinov2-small, trainable_fraction: 0.25}
  learning_parameters:
    # The frozen features are good, so a CPU spends its budget on views for the head, unless the data is very small.
    use_muon: true
    head_int8: true
    head_preview: 0.25
    head_views: 4
    head_steps: 900
    head_batch_size: 4
    head_learning_rate: 0.004
    megapixels: 26
    min_epochs: 1
    num_iters: 30
    batch_size: 4
    learning_rate: 0.0005
    backbone_rate_factor: 0.08
