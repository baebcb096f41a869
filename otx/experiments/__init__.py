"""The commands as functions: they work on folders, where the entity API works on objects."""
