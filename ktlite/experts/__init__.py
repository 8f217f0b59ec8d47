"""Routed experts on the hybrid path: hot ones in the device's slots, cold ones in the store that the pools read."""
