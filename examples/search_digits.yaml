# Search the learning rate and init's gain with Optuna. A gain at which the signal vanishes or
# explodes fails verify before any training; that trial is recorded as failed, and the search goes on.
# Needs the extras [optuna,digits].    trainprep examples/search_digits.yaml
defaults:
  - data: digits
  - _self_
  - override hydra/sweeper: optuna

mode: fit
model: {_target_: trainprep.models.DeepMLP, features: 64, width: 64, depth: 20, num_classes: 10}
task: classification
batch: {size: 64}
optimizer: {_target_: torch.optim.AdamW, lr: 0.002}
trainer: {max_epochs: 6}
stages:
  init:
    rules:
      linears: {type: linear, scheme: xavier_normal, gain: 1.4, bias: 0}
  verify: {}
objective: {metric: val_accuracy, direction: max}

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    sampler: {seed: 0}
    params:
      optimizer.lr: tag(log, interval(0.0001, 0.01))
      stages.init.rules.linears.gain: tag(log, interval(0.5, 3.0))
