# As `ddp`: the command starts the ranks in the same way for both.
accelerator: auto
devices: 2
strategy: ddp_spawn
