"""The bundled sweeps: one search space per file."""
