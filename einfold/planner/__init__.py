"""From an equation and shapes to a schedule of steps. No array data, no I/O."""
