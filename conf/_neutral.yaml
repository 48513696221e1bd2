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
  accumulate_grad_batches: null
  gradient_clip_val: null
  limit_train_batches: null
  limit_val_batches: null
  enable_checkpointing: null
shard:
  blocks: {type: null, path: null, exclude: null}
  replicas: null
  tensor_parallel: null
save:
  weights: true
  format: safetensors
  best: {metric: null, direction: null}
batch: {size: null, shuffle: null, workers: null, inputs: null, target: null}
processor: null
task: null
optimizer: {_target_: null, lr: null, weight_decay: null, layer_decay: null}
scheduler: null
ckpt_path: null
objective: {metric: null, direction: null, over: null}

hydra:
  job:
    name: trainprep
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${trainprep.launch_id:}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}-${trainprep.launch_id:}
