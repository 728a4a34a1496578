"""The architectures, written once for every engine."""
