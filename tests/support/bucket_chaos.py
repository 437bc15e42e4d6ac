"""chaos.py's workers and ledgers, with each server's checkpoint in a bucket, and two standbys.

Every acknowledged push must be in the model exactly once, and no takeover may show as a restart.
A server that has been replaced is also asked directly, and must answer nothing.

    python -m support.bucket_chaos [--faults N] [--seed S] [--mode M]
"""

import argparse
import collections
import contextlib
import itertools
import pathlib
import random
import secrets
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gradpool as gp
from gradpool._client.channels.failover import ServerAddresses
from gradpool._protocol.messages import SERVICE
from gradpool._transport import Broken, Credentials, Deadline, dial

from . import chaos, s3
from .processes import PATIENCE, ServerProcess
from .proxy import Proxy
from .servers import eventually, impatient

WEIGHTS = {
    "kill_holder": 6,
    "kill_holder_and_lose_replies": 3,
    "kill_standby": 6,
    "stop_holder": 4,
    "suspend_holder": 5,
    "suspend_standby": 4,
    "cut_holder_off_the_store": 5,
    "cut_holder_off_its_clients": 8,
    "store_refuses": 8,
    "store_is_slow": 6,
    "lose_replies": 25,
    "drop": 8,
    "interrupt_worker": 8,
    "kill_worker": 2,
}
_LATENCY_SECONDS = 0.05  # as a cloud's, which also leaves the CPU to the servers that are starting
REPLACED = "over, so this one has stopped"


class Relaunched(ServerProcess):
    def relaunch(self):
        """Does not wait for it, so later faults also meet servers that are still starting."""
        self.kill()
        self._launch("--bind", self.address)


class Member:
    """A server, with its own way to the store, and its clients' way to it."""

    def __init__(self, stack, port, flags):
        self.relay = stack.enter_context(s3.Relay(port))
        self.relay.fault = lambda *_: _LATENCY_SECONDS
        self.server = stack.enter_context(Relaunched(*flags, env=self.relay.env))
        self.proxy = stack.enter_context(Proxy(self.server.address))


class Trio:
    """Three servers on one prefix. To `chaos.Trial` they are one server, and one proxy."""

    def __init__(self, stack, port, flags):
        self.members = [Member(stack, port, flags) for _ in range(3)]
        self.address = "|".join(each.proxy.address for each in self.members)

    @property
    def log(self):
        lines = (line for each in self.members for line in each.server.log.splitlines())
        return "\n".join(line for line in lines if REPLACED not in line)

    def holder(self, among=None):
        def reach(where, limit):
            return dial(where, SERVICE, anyone, "tcp", limit)

        def find():
            self.revive(among)
            with contextlib.suppress(Broken, gp.ServerUnavailableError):
                connection = addresses.connect(anyone, Deadline(20), reach)
                connection.close()
                return by_address[connection.peer]

        by_address = {each.server.address: each for each in among or self.members}
        anyone, addresses = Credentials.of(None, None), ServerAddresses.parse("|".join(by_address))
        return eventually(find, PATIENCE)

    def others(self, member):
        return [each for each in self.members if each is not member]

    def drop(self):
        return self.holder().proxy.drop()

    def revive(self, among=None):
        """On a busy machine a server may be replaced unplanned. That must do no harm either."""
        for each in among or self.members:
            if (status := each.server.process.poll()) is not None:
                assert status == 1 and REPLACED in each.server.log.splitlines()[-1], each.server.log
                each.server.relaunch()


class BucketTrial(chaos.Trial):
    def __init__(self, mode, generator, port):
        super().__init__(mode, generator, journal=True)
        self.port = port

    def start(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.threads = self.enter_context(ThreadPoolExecutor(2))
        firsts = [
            gp.ParameterServer(optimizer=gp.optim.SGD(1.0), lost_after=0.2)
            for _ in range(self.count)
        ]
        with gp.ParameterServerClient(firsts) as client:
            client.initialize_parameters(chaos._zeros(self.count))
        self.servers = []
        for first in firsts:
            first.save(url := f"s3://{s3.BUCKET}/{secrets.token_hex(4)}")
            flags = ["--checkpoint", url, "--standby", "--takeover-after", 1, *self.flags]
            self.servers.append(Trio(self, self.port, [*flags, "--log-level", "warning"]))
        self.proxies = [self.servers] * len(chaos.CLIENTS)
        self.ledgers = [folder / f"ledger-{index}" for index in range(len(chaos.CLIENTS))]
        self.workers = [self._spawn(index) for index in range(len(chaos.CLIENTS))]
        self._await_progress(range(len(chaos.CLIENTS)))

    @property
    def trio(self):
        return self.servers[self.target]

    def inflict(self, fault):
        for trio in self.servers:
            trio.revive()
        return super().inflict(fault)

    def kill_holder(self, index, details):
        self._audit()
        self.trio.holder().server.relaunch()  # as a third standby for itself, at first
        return True

    def kill_holder_and_lose_replies(self, index, details):
        """Those to the fence and to the claim, for which the standbys race."""
        holder = self.trio.holder()
        with contextlib.ExitStack() as stack:
            for each in self.trio.others(holder):
                stack.enter_context(_failing(each, _puts_without_reply(details.randint(1, 3))))
            holder.server.kill()
            self.trio.holder(self.trio.others(holder))
        holder.server.relaunch()
        return True

    def kill_standby(self, index, details):
        details.choice(self.trio.others(self.trio.holder())).server.relaunch()
        return True

    def stop_holder(self, index, details):
        server = self.trio.holder().server
        assert server.stop() == 0 or REPLACED in server.log.splitlines()[-1], server.log
        server.relaunch()
        return True

    def suspend_holder(self, index, details):
        holder = self.trio.holder()
        return self._replace(holder, _suspended(holder.server))

    def suspend_standby(self, index, details):
        with _suspended(details.choice(self.trio.others(self.trio.holder())).server):
            time.sleep(details.uniform(0, 1.5))
        return True

    def cut_holder_off_the_store(self, index, details):
        holder, fault = self.trio.holder(), details.choice(["hang up", 503])
        return self._replace(holder, _failing(holder, lambda *_: fault))

    def cut_holder_off_its_clients(self, index, details):
        proxy = self.trio.holder().proxy
        proxy.refusing = True
        proxy.drop()
        time.sleep(details.uniform(0, 0.3))
        proxy.refusing = False
        return True

    def store_refuses(self, index, details):
        share, answer = details.choice([0.5, 1]), details.choice([500, 503, "hang up"])
        return self._for_all(lambda *_: answer if random.random() < share else None, details)

    def store_is_slow(self, index, details):
        return self._for_all(lambda *_: random.uniform(0, 0.3), details)

    def lose_replies(self, index, details):
        holder, fault = self.trio.holder(), _puts_without_reply(details.randint(1, 3))
        with _failing(holder, fault):
            return fault.lost.wait(5)

    def finish(self):
        tally = super().finish()
        entries = [e for index in range(len(chaos.CLIENTS)) for e in self._entries(index)]
        outcomes = [each["outcomes"][0] for each in entries]
        versions = [each["version"] for each in outcomes if each.get("exact")]
        if self.mode == "asynchronous":
            assert len(set(versions)) == len(versions), "two servers acknowledged one version"
        logs = [each.server.log for trio in self.servers for each in trio.members]
        self.takeovers = sum(log.count(" over, at version ") for log in logs)
        return tally

    def _for_all(self, fault, details):
        with contextlib.ExitStack() as stack:
            for each in self.trio.members:
                stack.enter_context(_failing(each, fault))
            time.sleep(details.uniform(0.05, 0.6))
        return True

    def _replace(self, holder, absence):
        """Keeps the holder away until another serves, with calls of its own waiting for it."""
        options = {"transport": "tcp", "connect_timeout": 15, "timeout": PATIENCE}
        ids = [None, 99] if "asynchronous" in self.mode and self.count == 1 else [None]
        with contextlib.ExitStack() as stack:
            try:
                clients = [
                    stack.enter_context(
                        gp.ParameterServerClient(holder.server.address, n, **options)
                    )
                    for n in ids
                ]
            except gp.ServerUnavailableError:
                return False
            for client in clients:  # or each would wait that long for the holder to come back
                stack.enter_context(impatient(client, connect_timeout=1))
            with absence:
                self.trio.holder(self.trio.others(holder))
                calls = [self.threads.submit(clients[0].force_aggregation)]
                if len(clients) > 1:
                    calls = [
                        self.threads.submit(clients[0].pull_parameters),
                        self.threads.submit(clients[1].push_gradients, chaos._zeros(1)),
                    ]
                time.sleep(0.05)
            assert holder.server.process.wait(PATIENCE) == 1, holder.server.log
            for call in calls:
                assert isinstance(call.exception(), gp.ServerUnavailableError), "it has answered"
        self.trio.revive()
        self._audit()
        return True


@contextlib.contextmanager
def _suspended(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def _failing(member, fault):
    usual, member.relay.fault = member.relay.fault, fault
    try:
        yield
    finally:
        member.relay.fault = usual


def _puts_without_reply(count):
    def fault(method, path):
        if method == "PUT" and "/journal/" in path and (left := next(countdown, 0)):
            if left == 1:
                fault.lost.set()
            return "lose reply"
        return None

    countdown, fault.lost = iter(range(count, 0, -1)), threading.Event()
    return fault


def run(mode, faults, generator, port):
    """One trial. Returns the counts of faults and of pushes, and the number of takeovers."""
    happened = collections.Counter()
    with BucketTrial(mode, generator, port) as trial:
        trial.start()
        for fault in faults:
            happened[fault] += trial.inflict(fault)
        return happened, trial.finish(), trial.takeovers


def main():
    if not s3.is_isolated():
        sys.exit(s3.run_isolated("-u", "-m", __spec__.name, *sys.argv[1:]).returncode)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=chaos.MODES, help="by default, each in turn")
    arguments = parser.parse_args()
    generator, began = random.Random(arguments.seed), time.monotonic()
    faults, pushes, takeovers = collections.Counter(), collections.Counter(), 0
    modes = [arguments.mode] if arguments.mode else list(chaos.MODES)
    each_trial = min(100, -(-arguments.faults // len(modes)))
    with s3.server() as port:
        for mode in itertools.cycle(modes):
            if (left := arguments.faults - faults.total()) <= 0:
                break
            chosen = generator.choices(list(WEIGHTS), WEIGHTS.values(), k=min(left, each_trial))
            happened, tally, count = run(mode, chosen, generator, port)
            faults, pushes, takeovers = faults + happened, pushes + tally, takeovers + count
            print(f"{mode}: {happened.total()} faults, {tally.total()} pushes, all accounted for")
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults)}")
    print(f"{takeovers} takeovers, {pushes.total()} pushes: {dict(pushes)}")


if __name__ == "__main__":
    main()
