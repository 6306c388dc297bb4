"""Cut a problem into passes that fit a limit."""
