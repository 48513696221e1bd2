# Two processes, each with a shard of every weight. Set trainer.devices for another number.
accelerator: auto
devices: 2
num_nodes: 1
strategy: fsdp2
