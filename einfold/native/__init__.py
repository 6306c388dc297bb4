"""Machine code: compiling plain Python to it, keeping it on disk, and linking it."""
