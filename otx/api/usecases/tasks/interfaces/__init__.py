"""One abstract class for each ability of a task."""
