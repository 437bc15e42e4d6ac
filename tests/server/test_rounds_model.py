"""Random histories of a job, played to the round logic and to a plain model of the rules."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import gradpool as gp
from gradpool._server import coordinator, members, report, round_closer
from gradpool._server.rounds import Rounds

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


class OnRounds(History):
    """`Rounds` alone. Its owner looks at it only after an event or at the deadline it names."""

    def start(self, server):
        self.rounds, self.deadline = Rounds(server._core.settings), math.inf

    def look(self):
        now = self.rules.now
        for node in self.rounds.overdue(now):
            self.rounds.lose(node)
        if closes := self.rounds.complete(now):
            self.rounds.close(self.rounds.version + 1)
        self.deadline = self.rounds.next_deadline(now)
        assert self.deadline > now
        return closes

    def on_join(self, node):
        self.rounds.join(node)

    def on_leave(self, node):
        self.rounds.leave(node)
        self.look()

    def on_drop(self, node):
        self.rounds.drop(node, self.rules.now)
        self.look()

    def on_contribute(self, node, value, weight):
        predicted = self.rounds.complete(self.rules.now, node)
        self.rounds.add(node, value, self.rules.now)
        assert self.look() == predicted
        return predicted

    def on_duplicate(self, node):
        assert node in self.rounds.contributors

    @invariant()
    def agrees(self):
        rules, rounds = self.rules, self.rounds
        if rules.now >= self.deadline:
            self.look()
        self.check_round(rounds.version, len(rounds.pending), rounds.waiting_for())
        assert {node for node in range(self.count) if rounds.is_member(node)} == rules.members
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
        for module in coordinator, members, report, round_closer:
            self.stack.enter_context(mock.patch.object(module, "monotonic", lambda: self.rules.now))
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


TestRoundsFollowTheRules = quick(OnRounds, 150)
TestTheServerFollowsTheRules = quick(OnServer, 80)
