"""Compile the step or a part of it, verify it against eager mode, and fall back if it fails."""
