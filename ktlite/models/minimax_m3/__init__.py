"""MiniMax-M3: a few dense layers, and then block-sparse attention with a mixture of experts."""
