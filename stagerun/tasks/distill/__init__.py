"""Knowledge distillation: a student learns from the probabilities that a teacher gives."""
