"""Multi-class, multi-label and hierarchical classification."""
