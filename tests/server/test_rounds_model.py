"""Random histories of a job, played to the state machine, a whole server and a plain model."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import gradpool as gp
from gradpool._protocol.messages import Hello
from gradpool._server import runner
from gradpool._server.machine import decide, records
from gradpool._server.machine.capture import capture, carried_records, restore
from gradpool._server.machine.model import ServedModel
from gradpool._server.machine.payloads import PushedTensors
from gradpool._server.machine.state import DeadlinesMoved, ServerState, apply
from gradpool._server.storage import entries
from gradpool._tensors.layout import Layout

LOST_AFTER = 3
NODES = st.integers(0, 3)


@st.composite
def server_settings(draw):
    nodes = draw(st.sampled_from([3, 4, 2, 1, None, None]))
    expected = draw(st.sampled_from([None, "all", *range(1, (nodes or 3) + 1)]))
    full = (nodes or 3) if expected == "all" else expected or nodes or 1
    return {
        "num_nodes": nodes,
        "expected_updates_per_round": expected,
        "min_updates_per_round": draw(st.none() | st.integers(1, full)),
        "round_timeout": draw(st.sampled_from([None, 5])),
    }


class Rules:
    """The documented rules, with every question answered from scratch."""

    def __init__(self, num_nodes, expected_updates_per_round, min_updates_per_round, round_timeout):
        everyone = expected_updates_per_round == "all"
        self.quorum = math.inf if everyone else expected_updates_per_round or num_nodes or 1
        self.elastic = everyone and num_nodes is None
        self.has_members = everyone or num_nodes is not None
        self.minimum = min_updates_per_round or (1 if everyone else None)
        self.timeout = round_timeout or math.inf
        self.members, self.lost, self.dropped_at = set(range(num_nodes or 0)), set(), {}
        self.pending, self.opened_at = {}, None
        self.now = self.version = self.value = 0

    def join(self, node):
        if self.has_members:
            self.members.add(node)
        self.lost.discard(node)
        self.dropped_at.pop(node, None)

    def leave(self, node):
        self.members.discard(node)

    def drop(self, node):
        if node in self.members:
            self.dropped_at[node] = self.now

    def contribute(self, node, value, weight):
        self.join(node)
        if not self.pending:
            self.opened_at = self.now
        self.pending[node] = value, weight

    @property
    def expired(self):
        return bool(self.pending) and self.now >= self.opened_at + self.timeout

    @property
    def missed(self):
        return self.lost - set(self.pending)

    def closes_with(self, nodes, expired):
        if len(nodes) >= self.quorum:
            return True
        everyone_in = self.has_members and self.members <= nodes
        if self.minimum is None:
            return bool(nodes) and everyone_in and not self.missed
        return len(nodes) >= self.minimum and (everyone_in or expired)

    @property
    def blocked_by_loss(self):
        """Whether a round is open that even all the remaining members could not close."""
        best = self.members | set(self.pending)
        return bool(self.pending and self.missed) and not self.closes_with(best, True)

    def settle(self):
        for node, at in list(self.dropped_at.items()):
            if self.now >= at + LOST_AFTER:
                del self.dropped_at[node]
                self.members.remove(node)
                self.lost.add(node)
        if self.closes_with(set(self.pending), self.expired):
            self.close()

    def close(self):
        values, weights = zip(*self.pending.values(), strict=True)
        if sum(weights):
            self.value = np.average(values, weights=weights)
        self.version += 1
        self.pending = {}
        if self.elastic:  # no later round is owed anything by those who went missing
            self.lost = set()


class History(RuleBasedStateMachine):
    """What can happen to a job. A subclass passes each event on to the code under test."""

    @initialize(options=server_settings())
    def begin(self, options):
        self.rules, self.connected = Rules(**options), set()
        self.count = options["num_nodes"] or 4
        if options["num_nodes"] is options["expected_updates_per_round"] is None:
            options = options | {"expected_updates_per_round": 1}  # so that any node may replace
        self.start(gp.ParameterServer(lost_after=LOST_AFTER, **options))

    def happen(self, event, *args):
        getattr(self.rules, event)(*args)
        self.rules.settle()
        return getattr(self, f"on_{event}")(*args)

    @rule(node=NODES)
    def connect(self, node):
        self.connected.add(node % self.count)
        self.happen("join", node % self.count)

    @rule(node=NODES, event=st.sampled_from(["leave", "drop", "drop"]))
    def depart(self, node, event):
        node %= self.count
        if node not in self.connected:
            self.connect(node)
        if event == "drop":
            self.connected.remove(node)
        self.happen(event, node)

    @rule(node=NODES, value=st.integers(-9, 9), weight=st.integers(0, 3))
    def contribute(self, node, value, weight):
        node, before = node % self.count, self.rules.version
        if node in self.rules.pending:
            self.on_duplicate(node)
        else:
            closed = self.happen("contribute", node, value, weight)
            assert closed == (self.rules.version > before)

    @rule(seconds=st.integers(1, 5))
    def wait(self, seconds):
        self.rules.now += seconds
        self.rules.settle()

    # Whole episodes, which single random events seldom add up to.

    @rule(node=NODES)
    def lose(self, node):
        self.depart(node, "drop")
        self.wait(LOST_AFTER)

    @rule(value=st.integers(-9, 9))
    def every_member_contributes(self, value):
        for node in sorted(self.rules.members - set(self.rules.pending)):
            self.contribute(node, value + node, 1)

    def check_round(self, version, pending, waiting_for):
        rules = self.rules
        assert (version, pending) == (rules.version, len(rules.pending))
        outstanding = rules.members - set(rules.pending)
        assert outstanding <= set(waiting_for) <= outstanding | rules.missed
        if rules.blocked_by_loss:
            assert rules.missed <= set(waiting_for)


class OnMachine(History):
    """The machine alone, looked at only after an event or at the deadline that it names.

    A replica is given each record as the bytes of a journal, and must stay its equal.
    """

    def start(self, server):
        self.state, self.replica = (ServerState(server._core.settings) for _ in range(2))
        self.deadline, self.clients, self.sent = math.inf, {}, 0
        layout, values = Layout.of([np.zeros(1)])
        record = decide.initialize(self.state, list(layout.specs), None, None, may_replace=False)
        record.origin = 0
        self.apply(record, ServedModel(layout, values, self.state.settings))

    def apply(self, record, payload=None):
        message, pieces = entries.encode(self.state, record, payload)
        stored = np.frombuffer(bytearray(b"".join(pieces)), np.uint8)
        copy = entries.decode_record(message)
        apply(self.replica, copy, entries.decode_payload(self.replica, copy, stored))
        if any(isinstance(each, DeadlinesMoved) for each in apply(self.state, record, payload)):
            self.deadline = 0

    def look(self):
        state, now = self.state, self.rules.now
        if now >= self.deadline:
            for record in decide.overdue(state, now):
                self.apply(record)
            if record := decide.close_if_complete(state, now):
                self.apply(record)
            self.deadline = state.rounds.next_deadline(now)
            assert self.deadline > now

    def on_join(self, node):
        self.look()
        self.sent += 1
        self.clients[node] = Hello(b"%d" % self.sent, node)
        self.apply(decide.connect(self.state, self.rules.now, self.clients[node]))

    def on_leave(self, node):
        self.apply(decide.set_member(self.state, self.rules.now, self.clients[node], False))
        self.look()

    def on_drop(self, node):
        self.apply(decide.disconnect(self.state, self.rules.now, self.clients.pop(node), "dropped"))
        self.look()

    def on_contribute(self, node, value, weight):
        self.look()
        self.sent += 1
        push = (self.clients[node].instance, self.sent) if node in self.clients else None
        new = records.Contribution(node, kind="parameter", weight=float(weight), push=push)
        record = decide.push(self.state, self.rules.now, new)
        tensors = self.state.model.layout.read([np.full(1, float(value))], "{}")
        self.apply(record, PushedTensors(tensors))
        closed = isinstance(record, records.RoundClosed)
        assert push is None or decide.earlier_outcome(self.replica, push, tuple)[1] == closed
        return closed

    def on_duplicate(self, node):
        with pytest.raises(gp.DuplicateUpdateError):
            self.on_contribute(node, 100, 1)

    @rule()
    def rebuild_the_replica_from_a_capture(self):
        self.replica = restore(*capture(self.state), self.state.settings)
        for record, payload in carried_records(self.state):
            tensors = self.replica.model.layout.read(payload.tensors.arrays(), "{}")
            apply(self.replica, record, PushedTensors(tensors))

    @invariant()
    def agrees(self):
        self.look()
        rules, rounds = self.rules, self.state.rounds
        for state in self.state, self.replica:
            self.check_round(
                state.rounds.version, len(state.rounds.pending), state.rounds.waiting_for()
            )
            assert set(state.members.ids()) == rules.members
            assert state.model.store.pin(None).arrays()[0] == pytest.approx(rules.value)
        ours, theirs = capture(self.state)[0], capture(self.replica)[0]
        assert (ours.workers, ours.clients) == (theirs.workers, theirs.clients)
        if rules.pending:
            obstacle = rounds.obstacle(rules.now, waiting_since=rules.opened_at)
            if rules.blocked_by_loss:
                assert set(obstacle.worker_ids) == rules.missed
            else:
                assert isinstance(obstacle, gp.TimeoutError if rules.expired else type(None))


class OnServer(History):
    """A whole server with local clients, on the model's clock."""

    def __init__(self):
        super().__init__()
        self.stack, self.clients = contextlib.ExitStack(), {}

    def start(self, server):
        self.stack.enter_context(mock.patch.object(runner, "monotonic", lambda: self.rules.now))
        server._core.runner._epoch = 1e9  # a whole number, so that deadlines are exact
        self.server = server
        server.initialize([np.zeros(1)])

    def teardown(self):
        self.stack.close()

    def on_join(self, node):
        self.clients[node] = self.stack.enter_context(gp.ParameterServerClient(self.server, node))

    def on_leave(self, node):
        self.clients[node].leave()

    def on_drop(self, node):
        with contextlib.suppress(InterruptedError), self.clients.pop(node):
            raise InterruptedError

    def on_contribute(self, node, value, weight):
        model = [np.full(1, float(value))]
        if node in self.clients:
            return self.clients[node].submit_update(model, weight=weight)
        return self.server.submit_update(node, model, weight=weight)

    def on_duplicate(self, node):
        with pytest.raises(gp.DuplicateUpdateError):
            self.on_contribute(node, 100, 1)

    @rule(node=NODES)
    def refuse(self, node):
        with pytest.raises(gp.NonFiniteError):
            self.on_contribute(node % self.count, math.nan, 1)

    @rule()
    def force(self):
        if self.rules.pending:
            self.rules.close()
        self.server.force_aggregation()

    @invariant()
    def agrees(self):
        rules, stats = self.rules, self.server.stats()
        self.check_round(stats.current_version, stats.pending_updates, stats.waiting_for)
        assert stats.active_workers == len(self.connected)
        assert self.server.get_global_parameters()[0] == pytest.approx(rules.value)
        if rules.blocked_by_loss:
            with (
                gp.ParameterServerClient(self.server) as observer,
                pytest.raises(gp.WorkerLostError) as raised,
            ):
                observer.snapshot(min_version=rules.version + 1)
            assert set(raised.value.worker_ids) == rules.missed


def quick(machine, examples):
    machine.TestCase.settings = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        phases=[Phase.generate, Phase.shrink],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return machine.TestCase


TestTheMachineFollowsTheRules = quick(OnMachine, 150)
TestTheServerFollowsTheRules = quick(OnServer, 80)
