"""What a rank adds to its saves and loads, and checks of them."""
