"""Running a task: its nodes, rounds and workers. docs/architecture.md follows one from start to verdict."""
