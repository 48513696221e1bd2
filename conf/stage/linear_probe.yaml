# @package _global_
# Only the last linear layer trains: `task_head` if there is one. All else stays in eval mode.
# To train another layer, set stages.linear_probe.rules.probe.path.
stages:
  linear_probe:
    kind: setattr
    before: verify
    rules:
      backbone: {set: {requires_grad: false, training: false}}
      probe: {type: linear, path: null, last: true, set: {requires_grad: true, training: true}}
