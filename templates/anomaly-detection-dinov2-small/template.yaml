format_version: 2
model_template_id: anomaly-detection-dinov2-small
name: PatchCore-DINOv2-small
task_type: ANOMALY_DETECTION
model_category: ACCURACY
is_default_for_task: true
weights_licence: Apache-2.0
summary: Compares each patch with a memory of good ones, in one pass. For any surface or part.
entrypoints:
  base: otx.algorithms.anomaly.task.PatchCoreTask
  pipeline: otx.algorithms.anomaly.pipeline.AnomalyDetectionPipeline
  parameters: otx.algorithms.anomaly.parameters.PatchCoreParameters
hyper_parameters:
  model:
    backbone: facebook/dinov2-small
    input_scale: 224
    feature_blocks: "10,7,4"  # one depth alone misses the defects of other scales
    memory_size: 3000
    pool_neighbours: false
    score_area: 0.01
  pot_parameters: {stat_subset_size: 32}
