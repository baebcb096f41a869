"""What a host program may ask of a task."""
