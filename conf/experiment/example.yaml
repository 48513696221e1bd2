# @package _global_
# What `trainprep` runs without a file: all five stages, on a small network.
defaults:
  - /model: example
  - _self_

stages:
  build: {}
  init:
    rules:
      convs: {type: conv, scheme: kaiming_normal, activation: auto, fan_mode: fan_out}
      norms: {type: batchnorm, scheme: ones, bias: 0}
  freeze:
    kind: setattr
    rules:
      stem: {path: stem, set: {requires_grad: false, training: false}}
  prune: {fetch: layer2}
  verify:
    rules:
      features: {path: 're:layer2', max: 50, min_std: 0.01}
