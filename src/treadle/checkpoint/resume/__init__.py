"""When a fit is checkpointed, and how a later process resumes it.

**Saving.** If a save stalls training for a time `t`, the next default one waits at least `100 t`. A
fit always saves when it finishes, is left by `break` or gets a signal, and again if a callback then
restores the best weights. A best checkpoint is taken at its own row; up to 64 MB of unsharded state
waits in memory for the next save, in case a better one comes. The history is written about once a
second. An exception writes only the history and a waiting best checkpoint. Callback state that
cannot be stored is an error after the first update. A NaN that your own code put in the weights
makes the save raise `NonFiniteError`, and the earlier checkpoints stay.

**Signals.** Ctrl-C and SIGTERM end the script with status 130 and 143. `except KeyboardInterrupt`
catches the first, and in a notebook the trainer can go on. A validation with over 1 s to go is
abandoned, and repeated on a resume. A loader or `steps()` body that blocks for 3 s is interrupted,
and the run is saved if its place in the data is still known. treadle leaves a signal alone if you
have set a handler, or if `fit` is not on the main thread.

**Resuming** also restores the loss scale, frozen flags, running metrics and compile tier. It takes
the recorded seed if `seed=None`, and the recorded thread count if the machine has as many. A run
from treadle 0.1 takes today's optimizer defaults, with a warning. A finished fit cannot be
lengthened if its schedule or an average's `start` depends on the length, or if a later fit is
stored. One that was left by `break` continues, unless a later fit has begun.

**Several fits.** Skipping a fit loads its last checkpoint and calls `before_fit` and `after_fit`,
so code between fits sees what it saw the first time. Nothing is written until there is something
new. The run keeps that checkpoint for the latest five fits. Older ones are still skipped exactly,
but code between them sees the oldest kept fit's state, with a warning. An interrupted fit that is
called again on the same trainer is a new fit of full length, and after a restart the two count as
one call.

**Changed settings** are refused without touching the trainer or the folder, unless `allow` names
them:

- `lr`, `schedule`: the new ones apply from the present step, and a schedule's own state starts
  afresh.
- `optimizer`: its state is kept if only numbers such as `betas` changed.
- `model`: weights that match are loaded. If any shape changed, the optimizer, transforms and
  callbacks start afresh.
- `data`, `batch_size`, `shuffle`: if the number of batches changed, the epoch in progress ends.
- `loss` (which covers a task), `transforms`, `metrics`, `train_metrics`: what changed starts
  without state.
- `frozen`, `accumulate`, `clip`, `precision`, `compile`, `seed`, `valid_every`, `model_kwargs`,
  `epochs`, `steps`: the new value applies.
- `attributes`: a starting value that you edited replaces the run's latest value.
- `config`, or a key or group such as `config.augment`: the new value is recorded.
- `machine`: there is no warning, and the thread count is left alone.
"""
