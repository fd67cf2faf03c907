"""When a fit is checkpointed, and how a later process resumes it."""
