"""Routed experts: choosing them, computing those in slots, and handing the rest to the CPU pools."""
