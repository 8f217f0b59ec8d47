"""Fitting ktlite to a machine: what `ktlite plan`, `ktlite tune` and `ktlite doctor` do."""
