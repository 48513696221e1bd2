# @package _global_
# A small transformers GPT-2 with random weights.
model:
  _target_: transformers.GPT2LMHeadModel
  config:
    _target_: transformers.GPT2Config
    vocab_size: 256
    n_positions: 128
    n_embd: 64
    n_layer: 4
    n_head: 4
    bos_token_id: 1
    eos_token_id: 2
inputs:
  input_ids: {shape: [4, 32], dtype: int64, high: '${model.config.vocab_size}'}
