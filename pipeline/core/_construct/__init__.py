"""Watching a constructor: postponed fills, loaded tensors, and builds without weights."""
