# @package _global_
# torchvision's ResNet-18 with random weights.
model:
  _target_: torchvision.models.resnet18
  num_classes: 10
inputs:
  x: {shape: [8, 3, 64, 64]}
