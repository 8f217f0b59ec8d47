"""Checkpoints as llama.cpp saves them: one GGUF file, or several splits, with the config and tokenizer inside."""
