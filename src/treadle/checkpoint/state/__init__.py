"""What a checkpoint holds, and how it is collected from a trainer and put back.

Whatever a fit changes in the model, loss, task, transforms or optimizer is saved, even if no
`state_dict` lists it. So is every `td.Scalar` that these, a callback or the training data can
reach, also through a closure or a global. An attribute that no fit changed is a setting, and keeps
your script's value. A tensor kept only for inspection, such as an attention map, makes checkpoints
larger.

- The search covers the attributes of all modules, and of the hooks and objects of your own classes
  that they hold, including those that the fit creates or deletes. For your own code, it also covers
  the closures, default arguments, classes and globals that it uses.
- It stores numbers, strings, `None`, enum members, dtypes, devices, tensors (detached), NumPy
  arrays and random generators, in lists, tuples, sets, dicts and deques. One that attributes share
  stays shared, but a view that the fit made of another tensor comes back as a copy.
- A warning names what it cannot store: an object or function that the fit creates or exchanges, a
  library's object whose attributes change, and a container of over 100,000 items. It comes after
  the first update or at the next save, and again on a resume, which also names a missing hook that
  the run had added.
- A module with `get_extra_state`, or a task or optimizer with its own `state_dict`, is taken to
  save such things itself. Of a transform with `state_dict`, only the generators are added.

A run's checkpoints also hold what a fit changes, after `before_fit`, in the attributes of a
callback of your own that has no `state_dict`. The search there leaves out its class and its
globals. Snapshots do not hold these, and at another world size all ranks get rank 0's.

Several callbacks or transforms of one class are told apart by the attributes that each had when a
trainer first got it, so they can be reordered, added or removed. Identical ones go by position.

If the script now starts a changed attribute from another value, the run's value wins, with a
warning, unless `allow` has `"attributes"` or an allowed change of `"model"`. Each rank gets its own
values back. At another world size, those that differed between ranks start from the script's, with
a warning. Snapshots, `trial`, `find_lr`, `save` and `load` carry this state too, with any
non-persistent buffer that a fit changed. `KeepBest`, `EarlyStopping` and `at=` leave it as it is.

A resume or a load also remakes buffers and parameters that a fit filled, added or resized, the
masks of `torch.nn.utils.prune`, and groups from `add_param_group`. Only your code can remake a
layer that a fit created or replaced with another class. That brings a warning at the save, and a
resume whose weights do not fit is refused. Make the layer before the trainer and pass
`allow=["model", "optimizer"]`, which keeps the weights and optimizer state. `reset` and `trial`
undo all of these changes.
"""
