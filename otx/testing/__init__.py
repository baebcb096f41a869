"""For authors of templates and tasks: the contract that each must keep, and generated data to test it on."""
