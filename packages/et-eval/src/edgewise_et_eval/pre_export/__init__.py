"""Running a model before it is a .pte file."""
