"""All that drives or patches lm-eval's tasks."""
