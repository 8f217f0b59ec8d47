"""Experts on the CPU: their formats, their store in shared memory, the kernels, and a pool for each NUMA node."""
