"""Benchmarks that need no download: of a server, of the engine and of the kernels."""
