"""Run the chunks of a sliced problem, here or on a cluster."""
