"""What users run beside the server: benchmarks, the tuner and the doctor."""
