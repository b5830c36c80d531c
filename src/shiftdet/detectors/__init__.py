"""Object detectors. They know nothing of domains."""
