"""HOW a workload trains. This runs on the workers, and imports nothing from `control`."""
