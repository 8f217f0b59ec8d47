"""Qwen3.5 MoE and its successors: three layers of Gated DeltaNet to each of gated attention, and an MTP head."""
