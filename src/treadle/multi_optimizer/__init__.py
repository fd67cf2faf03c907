"""Several optimizers that take turns within a step, as in GAN training.

Only this package knows of phases. Other code sees `task.subtasks`, `members_of(optimizer)` and
`runner.steps`.
"""
