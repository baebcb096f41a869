format_version: 2
model_template_id: detection-mmdet-yolox
name: mmdet-YOLOX
task_type: DETECTION
model_category: OTHER
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: The neck and head of mmdet's YOLOX-tiny on a timm ResNet-18. Needs the mmdet environment.
capabilities: [compute_representations]
extra: mmdet
entrypoints:
  base: otx.algorithms.detection.backends.mmdet_detector.MMDetTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.backends.parameters.MMDetParameters
hyper_parameters:
  model: {config: yolox/yolox_tiny_8xb8-300e_coco.py, backbone: resnet18.a1_in1k, input_scale: 416}
  learning_parameters:
    {num_iters: 50, batch_size: 8, head_batch_size: 8, learning_rate: 0.001, early_stop_patience: 10}
  postprocessing: {nms_iou_threshold: 0.65}
