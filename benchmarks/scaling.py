"""Shards and the four strategies over rate-limited links between network namespaces.

    python benchmarks/scaling.py        # as root, with iproute2 and the test dependencies

It prints each step's bytes and time beside a prediction, and exits with 1 if a target is missed.
The links are slow on purpose, so that they are the limit, and not the cores that all hosts share.

The prediction is for N ranks, L on each of H hosts, a model of M bytes, and links that carry B
bytes a second each way. A hop is one message's latency that the step must wait for.

    time = bytes in series / B + hops * latency + messages * the cost of one

    strategy          bytes on the busiest link   hops             messages from each rank
    all_reduce        2 M L (H - 1) / H           2 + M / (N s)    N - L in each hop
    hierarchical      2 M (H - 1) / H             2 + 2 M / (L s)  H - 1 in each hop but two
    parameter_server  M R with a preview, 2 M R   7                3 (N - L) + 2 S
    asynchronous      M R to 2 M R                2                S

R is how many models cross the busiest link each way: N - L if rank 0 hosts the server, and the
larger of N / S and L with S shards on hosts of their own. Compression divides it. s is a
collective's slice: 1 MiB, or if that is less, 4 MiB / N for all_reduce and 4 MiB / L for
hierarchical. Where a round trip takes 5 ms or more, s grows with it, up to 32 MiB / N, two ranks
all-reduce that much in one hop, and a parameter_server step takes 4 hops. The links here have no
delay, so a run checks only the first term.
"""

import contextlib
import dataclasses
import statistics
import sys
import time
from pathlib import Path

import click
import numpy as np
import pytest

import gradpool as gp

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import namespaces
from support.processes import ServerProcess
from support.ranks import CONTEXT, PATIENCE, run_ranks

ENV = {"GRADPOOL_TOKEN": "scaling"}
WORKERS = 2
LEAST_LINK_USE = 0.7
LEAST_SPEED_UP = {2: 1.7, 4: 3.0}


@dataclasses.dataclass(frozen=True)
class Setup:
    model_bytes: int
    mbit: int
    steps: int

    def seconds(self, models: float) -> float:
        """How long a link takes for that many copies of the model, headers aside."""
        return models * self.model_bytes * 8 / (self.mbit * 1e6)

    def filled(self, value: float) -> dict[str, np.ndarray]:
        """An embedding that is most of the model, and must be split, and a few small tensors."""
        small = self.model_bytes // 4 // 100
        sizes = {"embedding": self.model_bytes // 4 - 10 * small}
        sizes |= {f"layer{i}": small for i in range(10)}
        return {name: np.full(size, value, np.float32) for name, size in sizes.items()}


def timed(step, setup, barrier, host):
    """Each step's seconds after one to warm up, and the models per step that `host` sent."""
    step()
    barrier.wait(PATIENCE)
    before, marks = host.bytes_sent(), []
    barrier.wait(PATIENCE)
    marks.append(time.perf_counter())
    for _ in range(setup.steps):
        step()
        marks.append(time.perf_counter())
    barrier.wait(PATIENCE)
    return np.diff(marks), (host.bytes_sent() - before) / setup.steps / setup.model_bytes


def check(model, steps):
    """Every gradient is -1 and the learning rate 1, so each value counts the steps."""
    if not all((array == steps).all() for array in model.values()):
        raise RuntimeError(f"the model does not hold exactly {steps} steps")


def push_and_pull(worker_id, setup, barrier, addresses, server_host):
    model, gradients = setup.filled(0), setup.filled(-1)
    with gp.ParameterServerClient(addresses, worker_id) as client:
        client.initialize_parameters(model)
        result = timed(lambda: client.push_pull(gradients, out=model), setup, barrier, server_host)
    check(model, setup.steps + 1)
    return result


def measure_shards(setup: Setup, shards: int) -> tuple[float, float]:
    """Synchronous workers, whose own links have room for all the shards at once."""
    rates = [f"{setup.mbit}mbit"] * shards + [f"{4 * setup.mbit}mbit"] * WORKERS
    flags = ["--workers", WORKERS, "--optimizer", "sgd", "--lr", 1]
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(namespaces.cluster(len(rates), rate=rates))
        addresses = [
            stack.enter_context(
                ServerProcess("--bind", f"{h.ip}:0", "--no-checkpoint", *flags, host=h, env=ENV)
            ).address
            for h in hosts[:shards]
        ]
        arguments = setup, CONTEXT.Barrier(WORKERS), addresses, hosts[0]
        return slowest(run_ranks(WORKERS, push_and_pull, *arguments, env=ENV, hosts=hosts[shards:]))


def train(rank, setup, barrier, strategy, first_host):
    model, gradients = setup.filled(0), setup.filled(-1)
    with gp.DistributedOptimizer(model, gp.optim.SGD(1), strategy) as optimizer:
        result = timed(lambda: optimizer.step(gradients), setup, barrier, first_host)
    check(model, (setup.steps + 1) * (barrier.parties if strategy == "asynchronous" else 1))
    return result


def measure_strategy(setup: Setup, strategy: str, hosts: int, per_host: int) -> tuple[float, float]:
    with namespaces.cluster(hosts, rate=f"{setup.mbit}mbit") as cluster:
        places = [host for host in cluster for _ in range(per_host)]
        arguments = setup, CONTEXT.Barrier(len(places)), strategy, cluster[0]
        return slowest(run_ranks(len(places), train, *arguments, env=ENV, hosts=places))


def slowest(results) -> tuple[float, float]:
    """The slowest rank's median step, and the models sent."""
    return max(statistics.median(seconds) for seconds, _ in results), results[0][1]


def predict(strategy: str, hosts: int, per_host: int) -> tuple[float, float, float]:
    """The cost model, in models: what the busiest host sends, and the least and most time."""
    ranks = hosts * per_host
    remote = ranks - per_host
    if strategy == "parameter_server":  # the preview goes out while the pushes come in
        return remote, remote, remote
    if strategy == "asynchronous":  # the two directions overlap as far as the ranks drift apart
        return remote, remote, 2 * remote
    sent = 2 * (hosts - 1) / hosts * (per_host if strategy == "all_reduce" else 1)
    return sent, sent, sent


def heading(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_shards(setup: Setup) -> list[str]:
    """Returns the targets that were missed."""
    heading("shards", "models sent by one", "step", "link busy each way", "speed-up")
    missed, steps = [], {}
    for shards in (1, *LEAST_SPEED_UP):
        steps[shards], sent = measure_shards(setup, shards)
        use = setup.seconds(WORKERS / shards) / steps[shards]
        speed_up = steps[1] / steps[shards]
        row(shards, f"{sent:.2f}", f"{steps[shards]:.2f} s", f"{use:.0%}", f"{speed_up:.2f}x")
        if shards == 1 and use < LEAST_LINK_USE:
            missed.append(f"one shard using {LEAST_LINK_USE:.0%} of its link each way")
        if speed_up < LEAST_SPEED_UP.get(shards, 0):
            missed.append(f"{shards} shards at {LEAST_SPEED_UP[shards]}x")
    return missed


def report_strategies(setup: Setup) -> None:
    heading("hosts x ranks", "strategy", "models sent", "predicted", "step", "predicted")
    for hosts, per_host in ((2, 2), (3, 2)):
        for strategy in (member.value for member in gp.GradientSyncStrategy):
            step, sent = measure_strategy(setup, strategy, hosts, per_host)
            models, *bounds = predict(strategy, hosts, per_host)
            expected = " to ".join(f"{setup.seconds(each):.2f}" for each in sorted(set(bounds)))
            cells = f"{sent:.2f}", f"{models:.2f}", f"{step:.2f} s", f"{expected} s"
            row(f"{hosts} x {per_host}", strategy, *cells)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--megabytes", type=click.IntRange(min=1), default=16, help="The model's size.")
@click.option("--mbit", type=click.IntRange(min=1), default=200, help="A link's rate each way.")
@click.option("--steps", type=click.IntRange(min=1), default=5, help="Timed steps in each row.")
@click.option("--only", type=click.Choice(["shards", "strategies"]), help="One of the two tables.")
def main(megabytes: int, mbit: int, steps: int, only: str | None) -> None:
    setup = Setup(megabytes * 10**6, mbit, steps)
    print(f"{megabytes} MB of float32, links of {mbit} Mbit/s, the median of {steps} steps")
    try:
        missed = report_shards(setup) if only != "strategies" else []
        if only != "shards":
            report_strategies(setup)
    except pytest.skip.Exception as error:
        raise click.ClickException(f"this benchmark {error}") from None
    if missed:
        raise click.ClickException(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
