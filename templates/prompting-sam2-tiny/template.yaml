format_version: 2
model_template_id: prompting-sam2-tiny
name: SAM-2.1-Tiny
stands_in_for: [SAM_Tiny_ViT, Visual_Prompting_SAM_Tiny_ViT]
task_type: VISUAL_PROMPTING
model_category: SPEED
is_default_for_task: true
weights_licence: Apache-2.0
summary: Turns boxes or points into masks. Its decoder is fine-tuned on cached embeddings.
extra: transformers
entrypoints:
  base: otx.algorithms.visual_prompting.task.PromptingTask
  pipeline: otx.algorithms.visual_prompting.pipeline.PromptingPipeline
  parameters: otx.algorithms.visual_prompting.parameters.PromptingParameters
