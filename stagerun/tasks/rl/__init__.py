"""Reinforcement learning: drawing a step's replies, and scoring them."""
