"""The entity API of OTX 1.6. Nothing here imports torch."""

__version__ = "0.3.0"  # here, so that no lower package has to import `otx` itself
