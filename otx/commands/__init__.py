"""Each command as a function. One that uses a model reaches it through the template's task."""
