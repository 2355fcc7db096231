"""Decides for the whole job. docs/architecture.md has the state diagram."""
