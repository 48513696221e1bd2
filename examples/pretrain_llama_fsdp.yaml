# Pretrain a byte-level Llama with its weights sharded over two processes, on GPUs if there are any.
# Needs the extra [transformers].    trainprep examples/pretrain_llama_fsdp.yaml
# For a larger one, raise the sizes and trainer.devices: `mode=plan` states each rank's memory.
defaults:
  - trainer: fsdp
  - _self_

mode: fit
model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 256
    max_position_embeddings: 64
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2
    tie_word_embeddings: true
data: {_target_: example_data.python_manual, length: '${model.config.max_position_embeddings}'}
batch: {size: 16}  # on each rank
stages:
  init:
    rules:
      weights: {type: [linear, embedding], scheme: normal, std: 0.02}
  verify: {}
shard:
  blocks: {type: LlamaDecoderLayer}  # the default finds these too
task: causal_lm
optimizer:
  lr: 3e-3
  weight_decay: 0.1
  groups:
    norms: {type: norm, weight_decay: 0}
trainer: {max_epochs: 2, gradient_clip_val: 1.0}
