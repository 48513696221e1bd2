"""`mode=prep` and `mode=fit`: the Trainer, the data and the optimizer of the command."""
