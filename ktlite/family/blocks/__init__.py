"""The blocks of which transformers builds most models, under its names for their tensors.

Each has a shape, which holds numbers from the config and lists the block's tensors, and a class that loads and runs it.
A block's `name` is its module's in the checkpoint.
"""
