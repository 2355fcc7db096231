"""Decides for the whole job. docs/internals/architecture.md has the state diagram."""
