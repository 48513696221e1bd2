"""The packaged Hydra groups: model, data, stage, trainer and experiment."""
