"""The server's process: from a request to the scheduler's tokens and back, for any model family."""
