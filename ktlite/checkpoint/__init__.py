"""Finding a model's files and reading them. Nothing in a checkpoint is ever run."""
