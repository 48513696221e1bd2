# Take a pretrained SmolLM2-135M down by six blocks and a quarter of each MLP, and train it briefly
# to recover. Each stage shows the loss that it cost, and report.html what it kept. The run's
# `pretrained/` folder opens with transformers alone: AutoModelForCausalLM.from_pretrained(...).
# Needs the extra [transformers].    trainprep examples/shrink_smollm2.yaml
mode: fit
vars: {name: HuggingFaceTB/SmolLM2-135M}
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${vars.name}
  dtype: float32  # small updates are lost in the checkpoint's bfloat16
data: {_target_: example_data.python_manual, length: 64, tokenizer: '${vars.name}'}
batch: {size: 4}
stages:
  prune:
    remove: {path: 'model.layers.*', count: 6, by: influence}
    batches: 4
  narrow:
    rules:
      mlps: {path: '**.mlp', keep: 0.75, round_to: 8}
    batches: 4
task: causal_lm
optimizer: {lr: 2e-4}
trainer: {max_steps: 30, enable_checkpointing: false}
save: {format: pretrained}
