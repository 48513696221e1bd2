# @package _global_
# timm's ViT-Tiny with random weights, for small images.
model:
  _target_: timm.create_model
  model_name: vit_tiny_patch16_224
  img_size: 64
  depth: 12
  num_classes: 10
inputs:
  x: {shape: [8, 3, '${model.img_size}', '${model.img_size}']}
