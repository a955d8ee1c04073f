"""Ranks, the cut, schedules and gradient sums."""
