format_version: 2
model_template_id: detection-dfine-small
name: D-FINE-small
task_type: DETECTION
model_category: OTHER
weights_licence: Apache-2.0, but ImageNet's and COCO's terms may apply
summary: A real-time detection transformer, pretrained on COCO. Needs the transformers extra and suits a GPU.
capabilities: [compute_representations]
extra: transformers
entrypoints:
  base: otx.algorithms.detection.backends.transformers_detector.TransformersTask
  pipeline: otx.algorithms.detection.pipeline.DetectionPipeline
  parameters: otx.algorithms.detection.backends.parameters.TransformersParameters
hyper_parameters:
  model: {backbone: ustc-community/dfine-small-coco, input_scale: 640}
  learning_parameters:
    {num_iters: 60, batch_size: 8, learning_rate: 0.0002, backbone_rate_factor: 0.25, weight_decay: 0.0001,
     gradient_clip: 0.1, early_stop_patience: 10}
  postprocessing: {nms_iou_threshold: 0.7}
