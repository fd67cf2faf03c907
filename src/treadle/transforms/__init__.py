"""Built-in `td.Transform`s: tensor code that runs inside the step, and is compiled with it."""
