# @package _global_
# Any transformers causal language model, with random weights: model.config.model_type=opt.
# Sizes are further keys of the config: +model.config.num_hidden_layers=2.
model:
  _target_: transformers.AutoModelForCausalLM.from_config
  config:
    _target_: transformers.AutoConfig.for_model
    model_type: gpt2
inputs:
  input_ids: {shape: [4, 32], dtype: int64, high: 100}
