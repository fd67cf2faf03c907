"""Read finished or unfinished runs, say what went wrong in them, and show them on one page."""
