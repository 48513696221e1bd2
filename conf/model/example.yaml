# @package _global_
# A small convolutional network of plain torch layers: it needs no download and no extra.
model:
  _target_: trainprep.models.SmallConvNet
  num_classes: 10
  width: 16
inputs:
  x: {shape: [8, 3, 32, 32]}
