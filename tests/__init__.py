"""A regular package, so that a `tests` which another library has installed cannot shadow it."""
