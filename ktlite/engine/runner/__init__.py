"""Running batches on the device: decode steps, prefill chunks and sampling. It decides nothing."""
