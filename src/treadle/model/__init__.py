"""What treadle does to the user's modules. Nothing here knows of the training loop."""
