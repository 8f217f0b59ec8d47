"""Benchmarks that need no download: of a server, of the kernels, and a checkpoint to run them on."""
