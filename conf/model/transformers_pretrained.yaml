# @package _global_
# A pretrained causal language model: model.pretrained_model_name_or_path=HUB_NAME_OR_FOLDER.
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: distilbert/distilgpt2
inputs:
  input_ids: {shape: [4, 32], dtype: int64, high: 100}
