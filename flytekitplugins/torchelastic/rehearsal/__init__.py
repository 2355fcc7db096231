"""`flyte-elastic rehearse`: it runs a task undisturbed and under faults, and compares what the runs leave.

It may use all of the plugin. Only the command uses it.
"""
