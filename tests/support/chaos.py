"""Real workers and a real server under seeded faults, checked against the workers' ledgers.

Each push is 1 at a slot of its own and 0 elsewhere, and the server takes SGD steps of size 1 from
zeros. A push in a round of k therefore leaves -1/k in its slot, and the model shows exactly which
pushes it holds. With shards, each holds one such tensor, and is checked on its own. The seed fixes
the faults and their order, though not what they interrupt.

With a journal the server is killed far more often, and must stay one run that loses nothing.

    python -m support.chaos [--faults N] [--seed S] [--mode M] [--no-journal]
"""

import argparse
import collections
import contextlib
import itertools
import json
import logging
import os
import pathlib
import random
import signal
import tempfile
import time

import numpy as np

import gradpool as gp
from gradpool._client.client import core_of

from .processes import Script, ServerProcess
from .proxy import DOWN, UP, Proxy
from .servers import eventually

SLOTS = 1 << 16
CLIENTS = [
    {"transport": "shm"},
    {"transport": "tcp"},
    {"transport": "shm", "compression": gp.TopK(0.001)},
    {"transport": "tcp", "compression": "fp16"},
]
MODES = {  # the number of servers, and their flags
    "asynchronous": (1, ["--quorum", 1]),
    "elastic": (1, ["--quorum", "all"]),
    "synchronous shards": (2, ["--workers", len(CLIENTS), "--lost-after", 90]),
    "elastic, summed on arrival": (1, ["--quorum", "all", "--no-deterministic"]),
    "asynchronous shards": (2, ["--quorum", 1]),
}
WEIGHTS = {
    "cut": 50,
    "drop": 8,
    "deliver_late": 10,
    "interrupt_worker": 12,
    "freeze_worker": 4,
    "kill_worker": 6,
    "freeze_server": 4,
    "kill_server": 4,
    "stop_server": 2,
}
JOURNAL_WEIGHTS = WEIGHTS | {"kill_server": 36, "stop_server": 4}

Audit = collections.namedtuple("Audit", "run version slots pushes")


def work(addresses, worker_id, ledger, first):
    """Pushes for ever, and writes down each push before it and its outcomes after it."""
    generator, interruptible = random.Random(first), False

    def interrupt(*_):
        nonlocal interruptible
        if interruptible:
            interruptible = False
            raise KeyboardInterrupt

    def note(slot, outcomes):
        os.write(ledger, json.dumps({"slot": slot, "outcomes": outcomes}).encode() + b"\n")

    signal.signal(signal.SIGINT, interrupt)
    ledger = os.open(ledger, os.O_WRONLY | os.O_APPEND)
    options = {"timeout": 90, "connect_timeout": 90, **CLIENTS[worker_id]}
    client = gp.ParameterServerClient(addresses, worker_id, **options)
    servers, unknown, failed = _servers(client), {"outcome": "unknown"}, first >= len(CLIENTS)
    for slot in range(first, SLOTS, len(CLIENTS)):
        outcomes, runs = [unknown] * len(servers), [server.run for server in servers]
        note(slot, outcomes)
        try:
            interruptible = True
            if failed and len(servers) > 1:
                client.pull_parameters()  # as the manual says; some shards may have the last push
            failed = True
            outcomes = _push(client, slot, generator)
            interruptible = failed = False
        except (gp.NonFiniteError, gp.StaleUpdateError, gp.DuplicateUpdateError) as error:
            interruptible = False
            if not hasattr(error, "__notes__"):  # which would name the shards that took it
                outcomes = [{"outcome": "refused"}] * len(servers)
        except gp.ServerRestartedError:
            interruptible = False
            outcomes = [
                {"outcome": "restarted", "run": server.run.hex()}
                if server.run != run or len(servers) == 1
                else unknown
                for server, run in zip(servers, runs, strict=True)
            ]
        except KeyboardInterrupt:
            pass
        note(slot, outcomes)
        time.sleep(0.003)
    raise SystemExit("out of slots")


def _push(client, slot, generator):
    """Returns each server's acknowledgement."""
    servers = _servers(client)
    gradients = client.gradient_arrays() if generator.random() < 0.5 else _zeros(len(servers))
    for index in range(len(servers)):
        gradients[f"slots {index}"][:] = 0
        gradients[f"slots {index}"][slot] = 1
    gradients["poison 0"][:] = np.nan if generator.random() < 0.05 else 0
    base, acknowledged = 2**40 if generator.random() < 0.05 else 0, {"outcome": "acknowledged"}
    if generator.random() < 0.5:
        pulled = client.push_pull(gradients, base_version=base)
    else:
        version = client.push_gradients(gradients, base_version=base)
        if len(servers) == 1:
            return [acknowledged | {"run": servers[0].run.hex(), "version": version, "exact": True}]
        pulled = client.pull_parameters()  # since `version` is only the lowest of the shards'
    assert all(pulled[f"slots {i}"][slot] < 0 for i in range(len(servers))), "not in its own pull"
    return [
        acknowledged | {"run": server.run.hex(), "version": server.version, "exact": False}
        for server in servers
    ]


def _servers(client):
    """The client's view of each server, with its `run` and `version`."""
    core = core_of(client)
    return core.backend.proxies


def _zeros(servers):
    """A model that is cut between its tensors."""
    return {
        f"{name} {index}": np.zeros(size, np.float32)
        for index in range(servers)
        for name, size in [("slots", SLOTS), ("poison", 1)]
    }


class Trial(contextlib.ExitStack):
    """One model's life. Each fault is a method that returns whether it happened."""

    def __init__(self, mode, generator, journal=False):
        super().__init__()
        self.journal = journal
        self.mode = mode
        self.random = generator
        self.count, self.flags = MODES[mode]
        self.audits = [[] for _ in range(self.count)]  # by server
        self.resumed = {}  # by run, the audit of the checkpoint that it left
        self.target = 0  # the server that the current fault is aimed at

    def start(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.checkpoints = [folder / f"model-{index}.safetensors" for index in range(self.count)]
        firsts = [
            gp.ParameterServer(optimizer=gp.optim.SGD(1.0), lost_after=0.2)
            for _ in range(self.count)
        ]
        with gp.ParameterServerClient(firsts) as client:
            client.initialize_parameters(_zeros(self.count))
        self.servers = []
        for first, path in zip(firsts, self.checkpoints, strict=True):
            first.save(path)
            flags = ["--checkpoint", path, "--checkpoint-every", 25, *self.flags]
            flags += [] if self.journal else ["--no-journal"]
            self.servers.append(self.enter_context(ServerProcess(*flags, "--log-level", "warning")))
        self.proxies = [
            [self.enter_context(Proxy(server.address)) for server in self.servers] for _ in CLIENTS
        ]
        self.ledgers = [folder / f"ledger-{index}" for index in range(len(CLIENTS))]
        self.workers = [self._spawn(index) for index in range(len(CLIENTS))]
        self._await_progress(range(len(CLIENTS)))

    def inflict(self, fault):
        index = self.random.randrange(len(CLIENTS))
        details = random.Random(self.random.random())
        self.target = self.random.randrange(self.count) if self.count > 1 else 0
        self._await_progress([index])
        return getattr(self, fault)(index, details)

    def cut(self, index, details):
        proxy = self.proxies[index][self.target]
        largest = details.choice([60, 300, 100_000 if CLIENTS[index]["transport"] == "tcp" else 60])
        proxy.cut(details.choice([UP, DOWN]), details.randrange(largest))
        proxy.fired.wait(5)
        return proxy.disarm()

    def drop(self, index, details):
        return self.proxies[index][self.target].drop() > 0

    def deliver_late(self, index, details):
        """The worker gives up on a connection whose request then reaches the server after all."""
        proxy = self.proxies[index][self.target]
        proxy.stall(UP, details.randrange(60))
        proxy.fired.wait(5)
        if fired := proxy.disarm():
            proxy.drop(tell_server=False)
            time.sleep(details.uniform(0, 0.03))
        proxy.resume()
        return fired

    def interrupt_worker(self, index, details):
        self.workers[index].process.send_signal(signal.SIGINT)
        return True

    def freeze_worker(self, index, details):
        return _freeze(self.workers[index], details.uniform(0, 0.3))

    def kill_worker(self, index, details):
        self.workers[index].kill()
        self.workers[index] = self._spawn(index)
        return True

    def freeze_server(self, index, details):
        return _freeze(self.servers[self.target], details.uniform(0, 0.3))

    def kill_server(self, index, details):
        return self._restart(signal.SIGKILL)

    def stop_server(self, index, details):
        return self._restart(signal.SIGTERM)

    def finish(self):
        """Checks everything, and returns how many pushes ended in each way."""
        self._await_progress(range(len(CLIENTS)))
        for worker in self.workers:
            worker.kill()
        self._audit(force=True)
        entries = {e["slot"]: e for index in range(len(CLIENTS)) for e in self._entries(index)}
        tally = collections.Counter()
        for index, server in enumerate(self.servers):
            assert " ERROR " not in server.log, server.log
            assert "Traceback" not in server.log, server.log
            own = {slot: entry["outcomes"][index] for slot, entry in entries.items()}
            tally += check(own, self.audits[index], self.resumed, "asynchronous" in self.mode)
            if self.journal:
                assert len({audit.run for audit in self.audits[index]}) == 1, "a restart showed"
        return tally

    def _restart(self, number):
        self._audit()
        server, audits = self.servers[self.target], self.audits[self.target]
        live = audits[-1]
        assert server.stop(number) == (0 if number == signal.SIGTERM else -number)
        saved = gp.ParameterServer.load(self.checkpoints[self.target])
        slots, stats = saved.get_global_parameters_cloned()[0], saved.stats()
        closed = stats.total_pushes - stats.pending_updates
        audits.append(Audit(live.run, stats.current_version, slots, closed))
        if not self.journal:  # with which no push may be missing on account of a restart
            self.resumed[live.run] = audits[-1]
        assert stats.current_version >= live.version or (
            number == signal.SIGKILL and not self.journal
        )
        server.restart()
        return True

    def _audit(self, force=False):
        """Writes down what each server holds now."""
        addresses, pushes = [server.address for server in self.servers], [None] * self.count
        for index, address in enumerate(addresses if force else []):
            with gp.ParameterServerClient(address) as one:
                eventually(lambda one=one: not one.get_server_stats().active_workers)
                one.force_aggregation()
                pushes[index] = one.get_server_stats().total_pushes
        with gp.ParameterServerClient(addresses) as client:
            model = client.pull_parameters()
            for index, server in enumerate(_servers(client)):
                audit = Audit(
                    server.run.hex(), server.version, model[f"slots {index}"], pushes[index]
                )
                self.audits[index].append(audit)

    def _spawn(self, index):
        self.ledgers[index].touch()
        first = max((e["slot"] + len(CLIENTS) for e in self._entries(index)), default=index)
        addresses = [proxy.address for proxy in self.proxies[index]]
        call = f"work({addresses!r}, {index}, sys.argv[1], {first})"
        tests = str(pathlib.Path(__file__).parents[1])
        source = f"sys.path.insert(0, {tests!r}); from support.chaos import work; {call}"
        return self.enter_context(Script(source, self.ledgers[index]))

    def _entries(self, index):
        return map(json.loads, self.ledgers[index].read_text().split("\n")[:-1])

    def _await_progress(self, indices):
        """No fault may leave a worker stuck."""
        sizes = {index: self.ledgers[index].stat().st_size for index in indices}

        def moved():
            for worker in self.workers:
                assert worker.process.poll() is None, worker.log
            return all(self.ledgers[index].stat().st_size > size for index, size in sizes.items())

        eventually(moved, 60)


def _freeze(process, seconds):
    process.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.process.send_signal(signal.SIGCONT)
    return True


def check(entries, audits, resumed, one_per_round):
    """Compares the last ledger entry of each slot with the models seen, which are in order."""
    for audit in audits:
        held = np.flatnonzero(audit.slots)
        sizes = -1 / audit.slots[held]  # of the round that each push was in
        whole = np.rint(sizes).astype(int)
        assert np.allclose(sizes, whole, rtol=1e-5), "a push is there twice, or in part"
        assert set(whole) <= set(range(1, 2 if one_per_round else len(CLIENTS) + 1))
        rounds = [divmod(count, size) for size, count in collections.Counter(whole).items()]
        assert not any(rest for _, rest in rounds), "a round lacks a push"
        assert sum(count for count, _ in rounds) == audit.version, "versions and pushes disagree"
        assert audit.pushes in (None, len(held)), "the server counted pushes that it does not hold"
        for slot in held.tolist():
            assert entries[slot]["outcome"] != "refused", f"refused push {slot} is in the model"

    # What each run began with, and the latest model seen in it.
    runs = list(dict.fromkeys(audit.run for audit in audits))
    began = {run: resumed[before].slots for before, run in itertools.pairwise(runs)}
    by_run = {run: [audit for audit in audits if audit.run == run] for run in runs}
    for run, slots in began.items():
        for audit in by_run[run]:
            assert (audit.slots[slots != 0] == slots[slots != 0]).all(), "a saved push changed"

    tally = collections.Counter()
    for slot, entry in entries.items():
        outcome = entry["outcome"]
        if outcome == "restarted":
            for audit in by_run[entry["run"]]:
                assert audit.slots[slot] == began[audit.run][slot], f"push {slot} was applied"
        elif outcome == "acknowledged":
            due = [audit.version >= entry["version"] for audit in by_run[entry["run"]]]
            for audit, is_due in zip(by_run[entry["run"]], due, strict=True):
                if is_due or entry["exact"]:
                    assert (audit.slots[slot] != 0) == is_due, f"{entry} at version {audit.version}"
            if not any(due):
                assert entry["run"] in resumed, f"{entry} never reached the model"
                outcome = "acknowledged after its run's last audit"
        tally[outcome] += 1
    return tally


def run(mode, faults, generator, journal=False):
    """One trial under the named faults. Returns the counts of faults and of pushes."""
    happened = collections.Counter()
    with Trial(mode, generator, journal) as trial:
        trial.start()
        for fault in faults:
            happened[fault] += trial.inflict(fault)
        return happened, trial.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=MODES, help="by default, each in turn")
    parser.add_argument("--journal", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    weights = JOURNAL_WEIGHTS if arguments.journal else WEIGHTS
    logging.getLogger("gradpool.client").setLevel(logging.ERROR)  # each audit of restarted shards
    generator, began = random.Random(arguments.seed), time.monotonic()
    faults, pushes = collections.Counter(), collections.Counter()
    modes = itertools.cycle([arguments.mode] if arguments.mode else MODES)
    while (left := arguments.faults - faults.total()) > 0:
        mode = next(modes)
        chosen = generator.choices(list(weights), list(weights.values()), k=min(left, 100))
        happened, tally = run(mode, chosen, generator, arguments.journal)
        faults += happened
        pushes += tally
        print(f"{mode}: {happened.total()} faults, {tally.total()} pushes, all accounted for")
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults)}")
    print(f"{pushes.total()} pushes: {dict(pushes)}")


if __name__ == "__main__":
    main()
