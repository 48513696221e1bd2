# Synthetic token sequences: each token has one successor, but for a share of random ones.
_target_: trainprep.data.tokens
samples: 640
vocab_size: 64
length: 32
noise: 0.1
val_fraction: 0.2
