"""Look-up tables that are too large for the GPU: choosing their rows, fetching them, and using them."""
