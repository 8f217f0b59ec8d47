"""What every compilation needs first. The fork server does it once, and its children start with it."""

import os

os.environ["TRITON_INTERPRET"] = "0"
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # only debuggers and profilers read it

from triton.runtime.cache import triton_key

import gpu_attention.kernels  # noqa: F401

triton_key()  # a digest of Triton's whole library
