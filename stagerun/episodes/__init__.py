"""Completions of several turns, between which tools run, or an environment answers."""
