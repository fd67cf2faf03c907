"""Run the benchmarks, or those that are named, and print their tables in Markdown."""

import argparse
import inspect
import pkgutil
import platform
import time
import traceback
from pathlib import Path

import torch

# Each is "module:function". A function with a parameter named `data` gets the `--data` folder.
BENCHMARKS = {
    "mlp": "races:mlp",
    "cnn": "races:cnn",
    "transformer": "races:transformer",
    "toolbox": "races:toolbox",
    "unseen": "races:unseen",
    "compiling": "compiling:main",
    "jobs": "jobs:short",
    "inference": "inference:main",
    "interfaces": "interfaces:main",
    "memory": "memory:main",
    "quality": "quality:main",
    "import": "jobs:importing",
    "gpu": "gpu:main",
    "parallel": "parallel:main",
    "ddp": "ddp:main",
    "storage": "storage:main",
    "remote": "remote:main",
    "ensembles": "ensembles:members",
    "search": "ensembles:search",
    "estimators": "estimators:main",
    "report": "report:main",
    "rates": "rates:main",
    "watching": "watching:main",
}
# These run only when they are named.
LONG = {
    "everyday": "races:everyday",
    "layers": "layers:main",
    "lora-gpt2": "fine_tuning:gpt2",
    "lora-llama": "fine_tuning:llama",
    "bert": "fine_tuning:bert",
    "forecasting": "forecasting:main",
    "tables": "tables:main",
    "table-fit": "tables:fit_time",
    "long-jobs": "jobs:long",
    "transformer-no-dropout": "races:transformer_without_dropout",
}


def run(name, data):
    function = pkgutil.resolve_name(f"benchmarks.{(BENCHMARKS | LONG)[name]}")
    if "data" not in inspect.signature(function).parameters:
        function()
    elif data is not None:
        function(data=data)
    else:
        print(f"\n{name} is skipped: it needs --data FOLDER.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHMARKS | LONG)}")
    parser.add_argument("--data", type=Path, help="the folder of real data sets")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS | LONG):
        parser.error(f"there is no benchmark {sorted(unknown)}")
    if options.data is not None and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}")
    failed = []
    for name in options.names or BENCHMARKS:
        started = time.perf_counter()
        try:
            run(name, options.data)
        except Exception:  # The others are still worth having.
            traceback.print_exc()
            failed.append(name)
        print(f"\n({name} took {time.perf_counter() - started:.0f} s)", flush=True)
    if failed:
        raise SystemExit(f"These failed: {failed}")


if __name__ == "__main__":
    main()
