"""What a model family must give, and what it may build from."""
