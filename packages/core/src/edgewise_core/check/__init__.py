"""Running a finished file against its source on a few texts, with no lm-eval."""
