# What the command adds to the neutral settings.
seed: 0
