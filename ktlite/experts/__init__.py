"""Routed experts on the hybrid path: hot ones in the device's slots, cold ones in the store that the pools read.

Across layers an expert is numbered layer × experts per layer + its number in the layer.
"""
