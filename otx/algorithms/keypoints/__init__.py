"""Keypoint detection: the detector, and named points on each object."""
