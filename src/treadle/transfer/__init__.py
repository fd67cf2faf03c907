"""Transfer learning: freezing, fine-tuning, partial weight loading and feature caching."""
