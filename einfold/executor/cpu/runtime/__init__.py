"""The compiled code that every dtype shares: entry points, threads, memory and loops."""
