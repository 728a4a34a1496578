"""From a Hugging Face model to an XNNPACK .pte file."""
