"""What is done with entities: tasks and their evaluation."""
