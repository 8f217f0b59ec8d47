"""What the engine and the model families share: a batch, a sequence's state, and the contract between them."""
