# @package _global_
# Any torchvision classifier: model.name=resnet50. Pretrained: model.weights=DEFAULT.
model:
  _target_: torchvision.models.get_model
  name: resnet18
  weights: null
  num_classes: 1000
inputs:
  x: {shape: [4, 3, 224, 224]}
