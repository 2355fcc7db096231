"""What is registered with Flyte. Nothing here imports torch."""
