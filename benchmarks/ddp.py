"""Two one-thread ranks against a hand-written DDP loop: on one host, and across a slow link.

The two hosts are network namespaces, joined by a veth pair that `tc` throttles. That needs Linux,
root, iproute2 and util-linux. They vanish with their processes, and touch no other interface.
"""

import copy
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import treadle as td
from benchmarks.race import heading, keep_freed_memory, row, speed
from treadle.distributed import reducer

RANKS = 2
ROUNDS = 7
WARM_UP = 4  # Updates: an eager one, the compile, and two verifications.
LINK = "2gbit"
BY_HAND = "hand-written DDP"
CONTENDERS = {"treadle, eager": {}, "treadle, compiled": {"compile": True}}
WITHOUT_OVERLAP = {"treadle, eager, without overlap": {"bucket_bytes": 2**40}}
TARGETS = {"treadle, eager": "1.05x", "treadle, compiled": "0.8x"}


def transformer():
    """Return a model of 28M parameters, its loss, data, and the global batch size."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    return model, F.mse_loss, (torch.randn(512, 64, 768),) * 2, 16


def by_hand(model, loss, data, batch_size):
    """Yield after each update of the loop that an expert would write."""
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    generator = torch.Generator().manual_seed(0)
    inputs, target = data
    while True:
        order = torch.randperm(len(inputs), generator=generator)[dist.get_rank() :: RANKS]
        for rows in order.split(batch_size // RANKS):
            optimizer.zero_grad()
            loss(wrapped(inputs[rows]), target[rows]).backward()
            optimizer.step()
            yield


def with_treadle(model, loss, data, batch_size, compile=False, bucket_bytes=reducer.BUCKET_BYTES):
    trainer = td.Trainer(model, loss, compile=compile, device="cpu", seed=0)
    with closing(trainer.steps(data, steps=10**6, batch_size=batch_size, progress=False)) as steps:
        with patch.object(reducer, "BUCKET_BYTES", bucket_bytes):
            yield from itertools.islice(steps, WARM_UP)
        if compile and not trainer.explain().startswith("whole step compiled"):
            raise RuntimeError(trainer.explain())
        yield from steps


def race(where, contenders):
    """Time an update of each contender in turn, and print their times over the loop's."""
    torch.set_num_threads(1)
    keep_freed_memory()
    torch.manual_seed(0)
    model, *rest = transformer()
    loops = {BY_HAND: by_hand(copy.deepcopy(model), *rest)}
    loops |= {
        name: with_treadle(copy.deepcopy(model), *rest, **how) for name, how in contenders.items()
    }
    times = {name: [] for name in loops}
    with ExitStack() as stack:
        for loop in loops.values():
            list(itertools.islice(stack.enter_context(closing(loop)), WARM_UP + 1))
        for _, (name, loop) in itertools.product(range(ROUNDS), loops.items()):
            dist.barrier()
            started = time.perf_counter()
            next(loop)
            times[name].append(time.perf_counter() - started)
    if dist.get_rank() == 0:
        title = f"A transformer of 28M parameters, {where}"
        heading(title, "ms an update", "time (quartiles)", "target: at most")
        for name, seconds in times.items():
            ratio = speed(seconds, times[BY_HAND])[1]
            row(name, f"{statistics.median(seconds) * 1e3:,.0f}", ratio, TARGETS.get(name, ""))


def two_hosts():
    tools = all(map(shutil.which, ("ip", "tc", "unshare")))
    if not tools or subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        print("\nThe slow link is skipped: it needs Linux, root, ip, tc and unshare.")
        return
    with ExitStack() as stack:
        hosts = []
        for rank in range(RANKS):
            command = ["unshare", "--net", sys.executable, "-m", "benchmarks.ddp", str(rank)]
            hosts.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE)))
            stack.callback(hosts[-1].kill)
        for host in hosts:
            while os.path.samefile(f"/proc/{host.pid}/ns/net", "/proc/self/ns/net"):  # noqa: PTH121
                time.sleep(0.01)
        ends = [f"name link{rank} netns {host.pid}" for rank, host in enumerate(hosts)]
        subprocess.run(f"ip link add {ends[0]} type veth peer {ends[1]}".split(), check=True)
        for host in hosts:
            host.stdin.write(b"go\n")
            host.stdin.flush()
        if any(host.wait() for host in hosts):
            raise RuntimeError("A rank on the slow link failed.")


def host(rank):
    """Be one of the two hosts, inside its network namespace."""
    os.read(0, 3)  # Until the link is there. The pipe then closes only if the parent dies.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    link = f"link{rank}"
    for command in (
        "ip link set lo up",
        f"ip address add 192.0.2.{rank + 1}/24 dev {link}",
        f"ip link set {link} up",
        f"tc qdisc add dev {link} root tbf rate {LINK} burst 2mb latency 100ms",
    ):
        subprocess.run(command.split(), check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = link
    dist.init_process_group("gloo", "tcp://192.0.2.1:29500", rank=rank, world_size=RANKS)
    race(f"on two hosts with a {LINK}/s link", CONTENDERS | WITHOUT_OVERLAP)
    dist.destroy_process_group()


def main():
    td.launch(race, RANKS, "on one host", CONTENDERS)
    two_hosts()


if __name__ == "__main__":
    host(int(sys.argv[1])) if sys.argv[1:] else main()
