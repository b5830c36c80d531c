"""The model zoo: one recipe per model."""
