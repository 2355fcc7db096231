"""Runs the workers of one node."""
