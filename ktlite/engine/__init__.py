"""The scheduler process: it plans memory, loads the model, and turns requests into tokens."""
