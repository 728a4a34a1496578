"""One prompt, with or without pictures: its answer, and a check against the source model."""
