"""Running a .pte file."""
