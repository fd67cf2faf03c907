"""Other ways to write torch's operations, from which Inductor makes faster or safer code."""
