"""What a save checks."""
