_target_: torch.optim.AdamW
betas: null
