"""Several optimizers in one fit."""
