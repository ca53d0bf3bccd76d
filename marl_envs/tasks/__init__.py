"""The tasks that ship with the package, one to a file."""
