# One GPU. It is an error if there is none.
accelerator: gpu
devices: 1
