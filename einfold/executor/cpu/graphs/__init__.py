"""Running a list of contractions and elementwise operations in one compiled call."""
