"""What a kernel's check is made of: random inputs, running it beside its twin, and measures of their difference."""
