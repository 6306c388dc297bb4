"""The HTTP service: routes, limits, resident tensors, jobs and the inspector page."""
