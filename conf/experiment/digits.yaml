# @package _global_
# Twelve trainings of a 20-layer network on scikit-learn's digits (the extra [digits]), which
# differ in their init. Verify only warns here, so that its verdict can be set beside the result:
# the runs that fail a check do not learn, and the others reach about 90% accuracy.
defaults:
  - /data: digits
  - _self_

mode: fit
model: {_target_: trainprep.models.DeepMLP, features: 64, width: 64, depth: 20, num_classes: 10}
task: classification
batch: {size: 64}
optimizer: {_target_: torch.optim.AdamW, lr: 0.002}
scheduler: cosine
trainer: {max_epochs: 6, enable_checkpointing: false}
save: {weights: false}
stages:
  init:
    rules:
      linears: {type: linear, scheme: kaiming_normal, activation: relu, bias: 0}
  verify: {on_fail: warn}
objective: {metric: val_accuracy, direction: max, over: [seed]}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      stages.init.rules.linears.scheme: kaiming_normal,orthogonal,xavier_uniform,keep,normal,zeros
      seed: 0,1
