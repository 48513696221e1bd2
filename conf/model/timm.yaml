# @package _global_
# Any timm model: model.model_name=convnext_tiny. Pretrained: model.pretrained=true.
model:
  _target_: timm.create_model
  model_name: resnet18
  pretrained: false
  num_classes: null
inputs:
  x: {shape: [4, 3, 224, 224]}
