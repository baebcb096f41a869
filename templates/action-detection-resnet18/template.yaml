format_version: 2
model_template_id: action-detection-resnet18
name: Motion-Detector-ResNet-18
task_type: ACTION_DETECTION
model_category: SPEED
is_default_for_task: true
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: Finds who does what in a key frame, from an image backbone and a temporal head. Trains on a CPU.
entrypoints:
  base: otx.algorithms.action.task.ActionDetectionTask
  pipeline: otx.algorithms.action.pipeline.ActionDetectionPipeline
  parameters: otx.algorithms.action.parameters.ActionDetectionParameters
hyper_parameters:
  model: {input_scale: 224, trainable_fraction: 0.3}
  learning_parameters: {num_iters: 3, batch_size: 4, head_steps: 600, head_batch_size: 8, head_learning_rate: 0.006}
  augmentation: {horizontal_flip: false}  # left and right may be what tells actions apart
