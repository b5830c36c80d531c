"""Runs and sweeps on Ray, tracked in MLflow."""
