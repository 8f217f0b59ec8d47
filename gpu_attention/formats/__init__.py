"""Quantised numbers, and how kernels unpack them."""
