"""Reading, quantising and storing weights."""
