"""Checkpoints as transformers saves them: a folder of safetensors files, with JSON files beside them."""
