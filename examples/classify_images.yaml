# Train an image classifier on your own pictures: the new head alone for one epoch, then the whole
# pretrained ResNet-18. The run's `pretrained/` opens with timm.
# Needs the extra [timm], and a folder for each class, such as pictures/cats and pictures/dogs.
#     trainprep examples/classify_images.yaml data.root=pictures model.num_classes=2
mode: fit
model: {_target_: timm.create_model, model_name: resnet18.a1_in1k, pretrained: true, num_classes: 2}
data: {_target_: trainprep.data.image_folder, root: pictures, size: 160}
stages:
  freeze:
    kind: setattr
    rules:  # `training: false` also holds BatchNorm's statistics.
      backbone: {exclude: fc, set: {requires_grad: false, training: false}}
  thaw:
    kind: setattr
    at: {epoch: 1}
    rules:
      backbone: {exclude: fc, set: {requires_grad: true, training: true}}
  verify: {}
task: classification
optimizer: {lr: 3e-3, layer_decay: 0.8}
scheduler: cosine
trainer: {max_epochs: 5}
save: {format: pretrained}
