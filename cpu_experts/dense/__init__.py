"""What a GPU would do, for a machine that has none: dense products, attention, norms and routing.

Activations are float32. Stored numbers are float32, or BF16 bits as uint16. The vectors are LLVM's own, so one
source serves every CPU.
"""
