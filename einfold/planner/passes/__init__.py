"""Passes, each of which takes plan records and returns plan records."""
