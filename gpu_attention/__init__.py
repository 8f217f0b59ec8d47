"""Stateless Triton kernels, each beside a plain torch twin with the same signature.

Shapes are written with T tokens, D hidden channels, H heads of d channels, and k experts a token. Activations are
bfloat16 or float32, and an operation computes in float32 and returns its input's type unless it says otherwise.
"""
