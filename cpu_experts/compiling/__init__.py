"""What the kernels are written with: numba's settings, vector loops in LLVM, and atomic words."""
