"""MXFP4 experts on the CPU: their store in shared memory, the kernels, and a pool of threads for each NUMA node."""
