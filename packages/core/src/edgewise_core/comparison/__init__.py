"""Comparing a model with its source, and runs with each other."""
