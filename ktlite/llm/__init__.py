"""Talking to a model from Python or a terminal: one that this process starts, or one behind a URL."""
