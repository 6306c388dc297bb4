"""Run the passes of a sliced problem, here or on a cluster."""
