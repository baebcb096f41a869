"""The base tasks, and one folder for each task family."""
