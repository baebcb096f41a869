"""The metrics of OTX 1.6."""
