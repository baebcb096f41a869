"""Runs on clusters: across nodes, and as jobs of Slurm, Ray or Azure ML."""
