"""Dotted paths, of a model's layers and of a recipe's keys."""


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
