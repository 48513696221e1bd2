# Two processes, on GPUs where there are any. Set trainer.devices for another number.
accelerator: auto
devices: 2
strategy: ddp
