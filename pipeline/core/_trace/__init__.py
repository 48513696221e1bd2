"""Watching a forward, and running one that leaves no trace."""
