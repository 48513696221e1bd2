# Train a small byte-level GPT-2 from scratch, with its published init.
# Needs the extra [transformers].    trainprep examples/gpt2_from_scratch.yaml
defaults:
  - stage: gpt2
  - _self_

mode: fit
model:
  _target_: transformers.GPT2LMHeadModel
  config:
    _target_: transformers.GPT2Config
    vocab_size: 256
    n_positions: 64
    n_embd: 96
    n_layer: 3
    n_head: 4
    bos_token_id: 0
    eos_token_id: 0
data: {_target_: example_data.python_manual, length: '${model.config.n_positions}'}
stages:
  verify: {}
task: causal_lm
optimizer:
  lr: 3e-3
  weight_decay: 0.1
  groups:
    norms: {type: norm, weight_decay: 0}
    biases: {param: bias, weight_decay: 0}
trainer: {max_epochs: 2}
