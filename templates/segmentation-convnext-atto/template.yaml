format_version: 2
model_template_id: segmentation-convnext-atto
name: FPN-ConvNeXt-Atto
task_type: SEGMENTATION
model_category: SPEED
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: A light feature pyramid on a very small and fast network.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.segmentation.task.SegmentationTask
  pipeline: otx.algorithms.segmentation.pipeline.SegmentationPipeline
  parameters: otx.algorithms.segmentation.parameters.SegmentationParameters
hyper_parameters:
  model: {backbone: convnext_atto.d2_in1k, trainable_fraction: 0.6}
  learning_parameters:
    use_muon: true
    head_steps: 200
    head_learning_rate: 0.004
    megapixels: 200
    num_iters: 15
    batch_size: 4
    learning_rate: 0.001
    backbone_rate_factor: 0.3
    early_stop_patience: 10  # fine-tuning gains most as its step shrinks
