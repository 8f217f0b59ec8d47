"""ktlite serves large mixture-of-experts models on one workstation."""
