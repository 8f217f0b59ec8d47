"""Text and tokens: what the model families build their chat formats from. Nothing here loads torch."""
