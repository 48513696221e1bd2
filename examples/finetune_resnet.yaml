# Fine-tune a pretrained timm ResNet-18 with a new head and a frozen stem.
# Needs the extras [timm,digits].    trainprep examples/finetune_resnet.yaml
mode: fit
model: {_target_: timm.create_model, model_name: resnet18.a1_in1k, pretrained: true, num_classes: 10}
data: {_target_: example_data.digit_pictures, size: 64}
stages:
  init:
    rules:  # The loaded weights are protected, so this writes the new head alone.
      head: {type: linear, scheme: normal, std: 0.01, bias: 0}
  freeze:
    kind: setattr
    rules:
      stem: {path: [conv1, bn1], set: {requires_grad: false, training: false}}
  verify: {}
task: classification
optimizer:
  lr: 3e-3
  groups:
    backbone: {exclude: fc, lr: 1e-3}
trainer: {max_epochs: 2}
