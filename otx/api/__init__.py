"""The entity API of OTX 1.6. Nothing here imports torch."""
