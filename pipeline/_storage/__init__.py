"""What a run saves, and opening it again."""

from trainprep._storage.loading import load

__all__ = ["load"]
