"""The public functions: from users' arguments to a schedule, and from its output to a result."""
