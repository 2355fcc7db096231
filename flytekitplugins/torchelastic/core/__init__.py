"""What all other layers share."""
