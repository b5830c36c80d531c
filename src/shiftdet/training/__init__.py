"""Recipes, the training step, the loop and what it stores."""
