"""Checkpoints that are whole or absent. docs/internals/checkpoint-format.md describes the format."""
