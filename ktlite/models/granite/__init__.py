"""IBM Granite MoE."""
