_target_: torch.optim.Adam
betas: null
