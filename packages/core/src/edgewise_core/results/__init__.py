"""The results file, and all that is read from it."""
