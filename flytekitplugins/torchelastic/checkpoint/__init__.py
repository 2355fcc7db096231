"""Checkpoints that are whole or absent. docs/checkpoints.md describes the format."""
