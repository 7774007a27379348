"""WHERE a workload runs. This runs on your machine, and imports no framework."""
