"""The inference loop. It runs rows through forward passes, or through the generation engine."""
