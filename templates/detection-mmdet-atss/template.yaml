format_version: 2
model_template_id: detection-mmdet-atss
name: mmdet-ATSS
task_type: DETECTION
model_category: OTHER
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: mmdet's ATSS on a timm ResNet-50. Needs the mmdet environment and suits a GPU.
capabilities: [compute_representations]
extra: mmdet
entrypoints:
  base: otx.algorithms.detection.backends.mmdet_detector.MMDetTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.backends.parameters.MMDetParameters
hyper_parameters:
  model: {config: atss/atss_r50_fpn_1x_coco.py, backbone: resnet50.a1_in1k, input_scale: 640}
  learning_parameters:
    {num_iters: 50, batch_size: 8, head_batch_size: 8, head_learning_rate: 0.0005, learning_rate: 0.0002,
     backbone_rate_factor: 0.5, early_stop_patience: 10}
  postprocessing: {nms_iou_threshold: 0.6}
