"""Why a job failed or hangs, and whether its machines are fit to run it."""
