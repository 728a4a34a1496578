"""Timing a model as an app would run it."""
