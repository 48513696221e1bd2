# @package _global_
# BatchNorm keeps its statistics, scales and shifts through training.
stages:
  frozen_batchnorm:
    kind: setattr
    before: verify
    rules:
      statistics: {type: batchnorm, set: {training: false}}
      affine: {type: batchnorm, optional: true, set: {requires_grad: false}}
