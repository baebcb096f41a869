format_version: 2
model_template_id: detection-resnet50
name: Detector-ResNet-50
task_type: DETECTION
model_category: ACCURACY
model_status: DEPRECATED  # Detector-ConvNeXt-T is more accurate, smaller and faster
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Finds boxes with a larger network and input; training it needs a GPU.
capabilities: [compute_representations]
entrypoints:
  base: otx.algorithms.detection.task.DetectionTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.parameters.DetectorParameters
hyper_parameters:
  model:
    backbone: resnet50.a1_in1k
    input_scale: 640
    trainable_fraction: 0.8
    head_width: 192
    head_depth: 3
    adaptive_depth: false
  learning_parameters:
    num_iters: 60
    batch_size: 8
    learning_rate: 0.001
    # The a1 weights are ten times the usual size, and so is their step. With another backbone, use about 0.1.
    backbone_rate_factor: 1.0
    head_batch_size: 8
    head_learning_rate: 0.004
    early_stop_start: 30
    early_stop_patience: 10
  augmentation: {min_zoom: 0.6, max_zoom: 1.6, colour_jitter: 0.3}
