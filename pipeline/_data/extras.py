"""Importing the optional libraries."""

from trainprep.core._extras import optional

__all__ = ["optional"]
