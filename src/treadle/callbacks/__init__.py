"""Code that runs between steps."""
