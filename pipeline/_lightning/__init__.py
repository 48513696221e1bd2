"""Stages as Lightning callbacks."""
