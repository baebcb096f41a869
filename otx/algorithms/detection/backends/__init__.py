"""The detectors of other libraries."""
