"""Log-probabilities of many queries, with shared prefixes run once."""
