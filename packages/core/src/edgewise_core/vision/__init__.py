"""Pictures, and their rows among tokens."""
