"""On a CPU, runs of a graph's steps become lists of operations that one compiled call performs."""
