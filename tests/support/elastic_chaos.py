"""Kills, suspends, cuts off and adds the ranks of an elastic job at random moments.

    python -m support.elastic_chaos [--faults 300] [--seed 0]

`--faults` counts kills, suspensions, cut links and joins. Each job meets up to 50 of them, and one
restart of its server besides. It must end with the same bits on all survivors, and with the weights
of one process, to rounding. Its model adds up what it is shown and forgets nothing, so a row that
was lost or counted twice shows at the end.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time

import numpy as np

import gradpool as gp
from gradpool._collective import Communicator
from support.processes import PATIENCE, ServerProcess
from support.servers import eventually

CONTEXT = multiprocessing.get_context("forkserver")
COUNT, SIZE, LENGTH = 101, 7, 40_000  # so the last batch of an epoch leaves a share empty
RANKS, LOST_AFTER, FAULTS_PER_JOB = 4, 1.0, 50
SGD = gp.optim.SGD(0.01, momentum=0.9)
RANK_FAULTS = (
    "kill",
    "kill rank 0",
    "kill two",
    "kill inside a collective",
    "kill again while they regroup",
    "kill a newcomer in its download",
    "kill rank 0 in a newcomer's download",
    "suspend briefly",
    "suspend until it is left behind",
    "cut a link",
    "join",
)
RESTART = "restart the server"
FAULTS = (*RANK_FAULTS, RESTART)
_ROWS = np.random.default_rng(0).normal(size=COUNT)
_PATTERN = np.random.default_rng(1).normal(size=LENGTH)


def gradient(weights, rows):
    return _ROWS[rows].mean() * _PATTERN + 1e-5 * weights


def one_process(steps):
    """The reference: whole batches, and momentum by plain NumPy."""
    weights, velocity = np.zeros(LENGTH), 0.0
    with gp.DistributedOptimizer([np.zeros(1)], SGD, group=gp.Group(0, 1)) as order:
        for _, rows in zip(range(steps), order.batches(COUNT, SIZE, epochs=10**6), strict=False):
            velocity = 0.9 * velocity + gradient(weights, rows)
            weights -= 0.01 * velocity
            order.step([None])
    return weights


def arm(downloading):
    """SIGUSR1 makes this rank die in its next reduction, and SIGUSR2 cuts one of its links.

    Returns the function to call with its optimizer.
    """
    reduce, broadcast, doomed = Communicator.reduce, Communicator.broadcast, []

    def reduce_or_die(self, *args, **options):
        if doomed:
            threading.Timer(random.uniform(0, 3e-4), os.kill, (os.getpid(), signal.SIGKILL)).start()
        return reduce(self, *args, **options)

    def announced_broadcast(self, *args, **options):
        broadcast(self, *args, **options)
        if downloading is not None and not downloading.value:
            downloading.value = 1
            time.sleep(0.05)  # between the model and the optimizer's state

    def cut(opt):
        if peers := list(opt._loop.job.team.communicator._network._peers.values()):
            random.choice(peers).control.interrupt()

    Communicator.reduce, Communicator.broadcast = reduce_or_die, announced_broadcast
    signal.signal(signal.SIGUSR1, lambda *_: doomed.append(True))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    return lambda opt: signal.signal(signal.SIGUSR2, lambda *_: cut(opt))


def rank_main(address, founder, transport, last_step, downloading, results):
    watch = arm(downloading)
    weights = np.zeros(LENGTH) if founder else np.random.default_rng().normal(size=LENGTH)
    elastic = gp.Elastic(address, transport=transport, lost_after=LOST_AFTER, timeout=PATIENCE)
    with gp.DistributedOptimizer([weights], SGD, elastic=elastic) as opt:
        watch(opt)
        for rows in opt.batches(COUNT, SIZE, epochs=10**6):
            if opt.steps >= last_step.value:
                break
            time.sleep(0.002)  # the forward pass
            opt.step([gradient(weights, rows) if len(rows) else None])
    np.save(os.path.join(results, f"{os.getpid()}.npy"), weights)


class ChaosJob(contextlib.ExitStack):
    faults = RANK_FAULTS
    preloaded = ("gradpool", "numpy.random")
    further_steps = 300  # after the last fault
    one_process = staticmethod(one_process)

    def __init__(self, generator, results):
        super().__init__()
        self.random, self.results = generator, results
        self.server = self.enter_context(ServerProcess("--no-checkpoint"))
        self.last_step = CONTEXT.RawValue("q", 2**62)
        self.alive = {}
        self.callback(lambda: [self.kill(pid) for pid in list(self.alive)])

    def stats(self):
        with gp.ParameterServerClient(self.server.address) as client:
            return client.get_server_stats().elastic

    def start(self, founder=False, downloading=None):
        transport = self.random.choice(["auto", "auto", "tcp"])
        arguments = self.server.address, founder, transport, self.last_step, downloading
        process = self.process(*arguments, self.results)
        process.start()
        self.alive[process.pid] = process
        return process.pid

    def process(self, *arguments):
        return CONTEXT.Process(target=rank_main, args=arguments)

    def kill(self, *pids):
        for pid in pids:
            self.alive[pid].kill()
        for pid in pids:
            self.alive.pop(pid).join()

    def settled(self):
        """Waits until every live process has taken a further step as a member. Returns them."""
        begun = []

        def members():
            dead = [process for process in self.alive.values() if not process.is_alive()]
            assert not dead, f"a rank failed by itself: {dead}"
            stats = self.stats()
            if stats is None or {m.pid for m in stats.members} != self.alive.keys():
                return begun.clear()
            begun.append(stats.steps)
            return all(m.steps > begun[0] for m in stats.members) and [m.pid for m in stats.members]

        return eventually(members, PATIENCE)

    def strike(self, fault):
        while len(self.alive) < RANKS:
            self.start()
        members = self.settled()
        time.sleep(self.random.uniform(0, 0.01))
        self.inflict(fault, members)

    def inflict(self, fault, members):
        one, other = self.random.sample(members, 2)
        match fault:
            case "kill" | "kill rank 0":
                self.kill(one if fault == "kill" else members[0])
            case "kill two":
                self.kill(one, other)
            case "kill inside a collective":
                os.kill(one, signal.SIGUSR1)
                self.alive.pop(one).join()
            case "kill again while they regroup":
                self.kill(one)
                time.sleep(self.random.uniform(0, 0.1))
                self.kill(other)
            case "kill a newcomer in its download" | "kill rank 0 in a newcomer's download":
                newcomer = self.start(downloading=(downloading := CONTEXT.RawValue("b", 0)))
                eventually(lambda: downloading.value, PATIENCE)
                self.kill(members[0] if "rank 0" in fault else newcomer)
            case "suspend briefly" | "suspend until it is left behind":
                os.kill(one, signal.SIGSTOP)
                if "briefly" in fault:
                    time.sleep(self.random.uniform(0, 1.2 * LOST_AFTER))
                else:
                    eventually(lambda: all(m.pid != one for m in self.stats().members), PATIENCE)
                os.kill(one, signal.SIGCONT)
            case "cut a link":
                os.kill(one, signal.SIGUSR2)
            case "join":
                self.start()
            case "restart the server":
                self.server.kill()
                self.kill(one)
                self.server.restart()

    def finish(self):
        """Returns how many steps the job took."""
        self.settled()
        for pid in self.alive:  # so that none is past the last step before it knows of it
            os.kill(pid, signal.SIGSTOP)
        steps = self.last_step.value = self.stats().steps + self.further_steps
        for pid in self.alive:
            os.kill(pid, signal.SIGCONT)
        for process in self.alive.values():
            process.join(PATIENCE)
            assert process.exitcode == 0, process
        ends = [np.load(os.path.join(self.results, f"{pid}.npy")) for pid in self.alive]
        assert len({end.tobytes() for end in ends}) == 1, "the survivors differ"
        np.testing.assert_allclose(ends[0], self.one_process(steps), rtol=1e-8, atol=1e-10)
        return steps


def run(faults, seed, kind=ChaosJob):
    """One job that meets these faults in turn. Returns how many steps it took."""
    CONTEXT.set_forkserver_preload(list(kind.preloaded))
    with tempfile.TemporaryDirectory() as results, kind(random.Random(seed), results) as job:
        job.start(founder=True)
        job.settled()
        for fault in faults:
            job.strike(fault)
        return job.finish()


def main(kind=ChaosJob):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments, _ = parser.parse_known_args()
    generator, met = random.Random(arguments.seed), collections.Counter()
    faults = generator.choices(kind.faults, k=arguments.faults)
    for first in range(0, len(faults), FAULTS_PER_JOB):
        own = faults[first : first + FAULTS_PER_JOB]
        own.insert(generator.randrange(len(own)), RESTART)
        steps = run(own, arguments.seed + first, kind)
        met.update(own)
        print(f"an elastic job of {steps:,} steps was exact after {len(own)} faults", flush=True)
    print(f"{met.pop(RESTART, 0)} restarts of the server, and {met.total()} faults of ranks:")
    for fault, count in sorted(met.items()):
        print(f"{count:5} {fault}")


if __name__ == "__main__":
    main()
