"""What runs in the process of each rank."""
