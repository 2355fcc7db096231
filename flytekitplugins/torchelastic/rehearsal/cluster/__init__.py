"""The parts of Flyte and the training operator, played on one machine with a process for each pod.

The plugin's own tests run their jobs on it too.
"""
