# Two processes, each with a shard of every weight. Set trainer.devices for another number.
accelerator: auto
devices: 2
strategy: fsdp2
