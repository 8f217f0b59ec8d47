"""Each dialect turns its body into a `Job`, and the job's events into its own frames."""
