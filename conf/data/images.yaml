# Synthetic labelled images: each class is a coarse pattern under noise.
_target_: trainprep.data.images
samples: 640
classes: 10
channels: 3
size: 32
noise: 0.7
val_fraction: 0.2
