"""The run folder: who writes it, which checkpoints stay, and how it is read.

**One writer.** A folder is locked only during a fit or a save. It needs neither `flock` nor `fsync`
of a directory, so it can be on NFS, Lustre or CIFS. A second writer gets an error: at once on the
same host with `flock`, otherwise within about 2 s. After a kill, a new writer on the same host with
`flock` starts at once. Any other takes over after 20 s without a sign of life, and a suspended
writer that wakes fails at its next write. At a URL, the claim is in `.treadle/` and is rewritten
every 4 s, which needs a store whose listings show new files at once, as S3's, Google's and Azure's
do.

**URLs** are taken wherever a run or weights are saved, exported or read, but not for a logger, a
plot or the report's file. Pass a `str`, since `pathlib.Path` drops a slash.
`file://` is a local path. The store holds an ordinary run folder, which any tool can copy once the
run has finished. For S3, credentials come from the `AWS_*` variables, `~/.aws` or the instance's
role, and `FSSPEC_S3_ENDPOINT_URL` chooses another server. A `Run` with `storage_options` can stand
for its URL. Those options, and a URL's user, password and query, never reach files, messages or
reports, but a pickle of the `Run` holds them, for `td.launch`.

**Uploads** send a checkpoint's manifest last. A checkpoint without one is ignored, and the next
writer removes it.

- Retention removes a checkpoint from the store only after its replacements are whole there. One
  that it drops before its turn is never sent, so uploads do not pile up.
- The history and other files in `trainer.run_folder` go with each checkpoint, and every 15 s
  between. Hidden files and links are left out, and a file written after a fit waits for the next.
- During a fit, only a callback with `after_checkpoint`, and `at=`, wait for uploads.
- A failed request is retried for a minute. Then the next checkpoint, or the end of the fit, raises
  a `RunError` that names the local copy. Resuming on that machine uploads the rest.
- Retries do not change what training draws from Python's `random`: in the backend's module and
  the cloud providers' clients, treadle rebinds that name to a private generator. A file system
  that you wrote must use a `random.Random` of its own.

**The cache** is in `TREADLE_CACHE`, else `$XDG_CACHE_HOME/treadle` or `~/.cache/treadle`, with a
private folder for each run. Its tensors are deleted when a fit ends, so `at="best"` downloads them
again. You can delete it when no run is in progress and no upload has failed. If anything else has
written to the run since, it is refilled with all but model files and nested runs, and files that it
never uploaded move to `*.unsent-*`, with a warning. Readers use a private folder in `TMPDIR`
instead, and ignore or refuse names that would lead out of it.

**Many ranks** need no shared disk for a URL. Rank 0 uploads its cache. Under FSDP, a rank that
cannot see that cache uploads its own shards, and the manifest waits for them, as does the next
checkpoint. If such an upload fails, that checkpoint is dropped. On a resume each such host
downloads all the shards, and with `load` each rank does.
"""
