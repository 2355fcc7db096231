"""The kinds of values that a state may hold, and what saving and loading each of them takes."""
