# Take a pretrained SmolLM2-135M down by six blocks and a quarter of each MLP, and train it briefly
# to recover. Each stage shows the loss that it cost, and report.html what it kept. The run's
# `pretrained/` folder holds the tokenizer too, and opens with transformers alone:
# pipeline("text-generation", ...). For your own text, add `data.train=texts.jsonl`.
# Needs the extras [transformers,datasets].    trainprep examples/shrink_smollm2.yaml
mode: fit
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M
  dtype: float32  # small updates are lost in the checkpoint's bfloat16
processor: {}  # the model's own tokenizer
data:
  _target_: trainprep.data.table
  train: {_target_: example_data.python_paragraphs}
  max_length: 64
  val_fraction: 0.03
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
trainer: {max_steps: 20, enable_checkpointing: false}
save: {format: pretrained}
