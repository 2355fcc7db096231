"""The only code that sees a task or a `FlyteContext`."""
