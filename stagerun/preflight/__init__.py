"""Checks that need no torch. The component runs them before it submits, and the workers when they start."""
