"""Reinforcement learning: sampling a step's completions, and scoring them."""
