"""Other libraries' arrays: how each kind reaches the engine, and how the result goes back."""
