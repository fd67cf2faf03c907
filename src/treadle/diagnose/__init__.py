"""The learning rate finder, activation statistics, NaN origins, summaries and profiles."""
