"""Order: which two tensors to contract next."""
