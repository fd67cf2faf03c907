"""Many processes: how they meet, talk and share out a model. Nothing here knows of the loop."""
