format_version: 2
model_template_id: action-classification-resnet18
name: Motion-ResNet-18
stands_in_for: [MoViNet, Custom_Action_Classification_MoViNet]
task_type: ACTION_CLASSIFICATION
model_category: SPEED
is_default_for_task: true
weights_licence: Apache-2.0, but ImageNet's non-commercial terms may apply
summary: An image backbone on each frame, with a temporal head. Trains on a CPU.
entrypoints:
  base: otx.algorithms.action.task.ActionClassificationTask
  pipeline: otx.algorithms.action.pipeline.ActionClassificationPipeline
  parameters: otx.algorithms.action.parameters.ActionClassificationParameters
hyper_parameters:
  model: {input_scale: 160, trainable_fraction: 0.3}
  learning_parameters: {num_iters: 3, batch_size: 4, head_views: 2, head_batch_size: 16, head_learning_rate: 0.003}
  augmentation: {horizontal_flip: false, max_zoom: 1.2}  # left and right may be what tells actions apart
