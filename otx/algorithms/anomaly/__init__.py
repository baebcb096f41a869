"""Anomaly classification, detection and segmentation, learned from good images alone."""
