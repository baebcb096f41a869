format_version: 2
model_template_id: detection-detr-resnet50
name: DETR-ResNet-50
task_type: DETECTION
model_category: OTHER
model_status: DEPRECATED  # Detector-ConvNeXt-T is more accurate, smaller and faster
weights_licence: Apache-2.0, but ImageNet's and COCO's terms may apply
summary: DETR, pretrained on COCO, or any transformers detector by name. Needs the transformers extra and suits a GPU.
capabilities: [compute_representations]
extra: transformers
entrypoints:
  base: otx.algorithms.detection.backends.transformers_detector.TransformersTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.backends.parameters.TransformersParameters
hyper_parameters:
  model: {backbone: facebook/detr-resnet-50, input_scale: 640, trainable_fraction: 0.8}
  learning_parameters:
    {num_iters: 60, batch_size: 4, learning_rate: 0.0001, backbone_rate_factor: 0.1, weight_decay: 0.0001,
     gradient_clip: 0.1, early_stop_patience: 10}
  postprocessing: {nms_iou_threshold: 0.7}
