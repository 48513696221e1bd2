_target_: torch.optim.SGD
momentum: null
nesterov: null
