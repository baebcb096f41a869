"""The command line: each command declares flags, calls one library function and prints."""
