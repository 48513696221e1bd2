# Shorten a pretrained distilgpt2 from six blocks to three, and train it on. The run's
# `pretrained/` folder opens with transformers alone: AutoModelForCausalLM.from_pretrained(...).
# Needs the extra [transformers].    trainprep examples/shorten_distilgpt2.yaml
mode: fit
vars: {name: distilbert/distilgpt2}
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${vars.name}
data: {_target_: example_data.python_manual, length: 64, tokenizer: '${vars.name}'}
batch: {size: 4}
stages:
  prune: {remove: 'transformer.h.[3-5]'}
  verify: {}
task: causal_lm
optimizer: {lr: 2e-4}
trainer: {max_steps: 40, enable_checkpointing: false}
save: {format: pretrained}
