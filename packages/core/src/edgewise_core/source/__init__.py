"""The Hugging Face model that a file was exported from."""
