"""Log-probabilities of many requests, with shared prefixes run once."""
