"""What a run saves, and opening it again."""

from trainprep._storage.loading import load, replay

__all__ = ["load", "replay"]
