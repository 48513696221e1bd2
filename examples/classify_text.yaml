# Train a text classifier on a CSV file, with LoRA on a pretrained encoder. The run's `pretrained/`
# holds the merged model, which transformers.pipeline("text-classification", ...) runs.
# The tickets are made up: model-written and model-labelled.
# Needs the extra [peft].    trainprep examples/classify_text.yaml
mode: fit
model:
  _target_: transformers.AutoModelForSequenceClassification.from_pretrained
  pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
  num_labels: 3
data:
  _target_: trainprep.data.table
  train: examples/tickets.csv
  text: text
  label: label
  val_fraction: 0.25
batch: {size: 8}
stages:
  lora:  # The classifier is new, so it trains in full.
    rules:
      attention: {path: ['**.query', '**.value'], r: 8, alpha: 16}
  verify: {}
task: classification
optimizer: {lr: 3e-3}
scheduler: linear
trainer: {max_epochs: 5}
save: {format: pretrained}
