"""Races einfold against the peers that are installed. Run `python -m benchmarks --help`."""
