# One process on the CPU.
accelerator: cpu
devices: 1
