"""The public functions and classes, and nothing else."""
