"""Jobs: `submission` makes one, `queue` gives it its turn, and `work` runs it in a process."""
