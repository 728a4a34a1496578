"""The machine, its files, the Hub and the terminal."""
