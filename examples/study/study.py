"""A whole study from study.yaml: a sweep that is killed, resumed from S3, compared and exported.

    python examples/study/study.py

The S3 server is moto, started here on localhost with dummy credentials, so nothing else is
contacted. It needs `pip install scikit-learn s3fs "moto[s3]" flask-cors`. The report and the model
go to out/study. The resume first waits 20 s, to be sure that the killed writer is gone.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import digits
import numpy as np
import torch

import treadle as td
from treadle.cli import app

CONFIG = str(Path(__file__).resolve().with_name("study.yaml"))
URL = "s3://studies/digits"


def treadle(*arguments):
    """Run the `treadle` command in this process."""
    if status := app(arguments, standalone_mode=False):
        sys.exit(status)


@contextmanager
def s3_server():
    """Start an S3 server with one bucket, and make it the only one that fsspec knows."""
    import fsspec
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_"))}
    environment |= {
        "FSSPEC_S3": json.dumps(options),  # For the process that is killed.
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    try:
        with (
            patch.dict(os.environ, environment, clear=True),
            patch.dict(fsspec.config.conf, s3=options),
        ):
            fsspec.filesystem("s3").mkdir("studies")
            yield
    finally:
        server.stop()


@contextmanager
def new_machine():
    """Work in an empty folder, with an empty cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        patch.dict(os.environ, TREADLE_CACHE=f"{folder}/cache"),
    ):
        yield


def study(url, output):
    with new_machine():
        command = [sys.executable, "-m", "treadle", "train", CONFIG, f"--run={url}"]
        killed = subprocess.run(command, env=os.environ | {"PREEMPT": "1"})
        print(f"The sweep ended with status {killed.returncode}, and left:")

    with new_machine():
        treadle("runs", url)
        treadle("train", CONFIG, f"--run={url}")  # The same command resumes it.

        ranking = ["runs", url, "--sort", "valid_accuracy", "--reverse"]
        treadle(*ranking)
        with redirect_stdout(StringIO()) as table:
            treadle(*ranking, "--json")
        runs = [f"{url}/{row['name']}" for row in json.loads(table.getvalue())]
        print(f"The report is in {td.report(runs, output / 'report.html')}")

        config = td.Run.open(runs[0]).config
        model = digits.make_model(**config["model"]["init_args"])
        trainer = td.Trainer.from_run(runs[0], model, at="best", callbacks=[td.Standardize()])
        pixels, labels = digits.load_data(**config["data"]["init_args"])["test"]
        path = trainer.export(pixels, output / "model.pt2")
        exported = torch.export.load(path).module()(torch.as_tensor(pixels)).detach().numpy()
        np.testing.assert_allclose(exported, trainer.predict(pixels), atol=1e-4)
        print(f"{path} holds {runs[0]}, and gives predict's results.")
        print(f"Test accuracy: {(exported.argmax(1) == labels).mean():.3f}")


if __name__ == "__main__":
    with s3_server():
        study(URL, Path("out/study").absolute())
