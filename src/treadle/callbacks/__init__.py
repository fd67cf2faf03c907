"""Built-in `td.Callback`s: code that runs between steps."""
