# @package _global_
# A small transformers Llama with random weights.
model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 256
    max_position_embeddings: 128
    hidden_size: 64
    intermediate_size: 176
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
inputs:
  input_ids: {shape: [4, 32], dtype: int64, high: '${model.config.vocab_size}'}
