"""The deployment package. Nothing here imports torch."""
