"""Compiling Triton's kernels ahead: in parallel, and while the weights load.

All that comes of it is files in Triton's cache. A variant that is missed, or that fails, is compiled when it is first
launched.
"""
