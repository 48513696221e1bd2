# @package _global_
# Twelve trainings of a 20-layer network on scikit-learn's digits (the extra [digits]), which
# differ in their init. Verify only warns here, so that its verdict can be set beside the result:
# the runs in which it finds an error stay near 10% accuracy, and the others learn.
defaults:
  - /data: digits
  - _self_

mode: fit
model: {_target_: trainprep.models.DeepMLP, features: 64, width: 64, depth: 20, num_classes: 10}
task: classification
optimizer: {_target_: torch.optim.SGD, lr: 0.005, momentum: 0.9}
scheduler: cosine
trainer: {max_epochs: 8, gradient_clip_val: 1.0, enable_checkpointing: false}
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
