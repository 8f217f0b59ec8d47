"""From a request to the scheduler's tokens and back, for any model family."""
