# What every recipe inherits. A key is listed here so that it can be overridden without `+`;
# null means its default.
defaults:
  - _self_
  - override /hydra/job_logging: none

seed: null
mode: prep
stages: {}
inspect: {type: null, path: null, param: null, exclude: null}
trainer:
  accelerator: cpu
  devices: 1
  strategy: null
  precision: null
  max_epochs: null
  max_steps: null
save:
  weights: true
  format: safetensors
ckpt_path: null

hydra:
  job:
    name: trainprep
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${trainprep.launch_id:}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}-${trainprep.launch_id:}
