"""MiniMax-M3, for text: a few dense layers, and then block-sparse attention with a mixture of experts."""
