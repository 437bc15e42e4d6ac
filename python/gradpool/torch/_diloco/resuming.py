"""Saves a worker's position, and resumes from it as far as the server still allows."""

import logging

import numpy as np

from ..._native import Tensors
from ..._protocol.messages import JobPosition, SyncNote
from .flight import Flight
from .saved import SavedFlight, SavedPosition, SavedResiduals
from .syncer import Syncer

_log = logging.getLogger("gradpool.training")


def save(syncer: Syncer) -> SavedPosition:
    """Waits for no peer, only for a push that is on its way, since that changes the residuals."""
    position, flight, names = syncer.position, syncer.flight, syncer.replica.layout.names
    if syncer.behind:
        return SavedPosition(position.steps)
    saved_flight = None
    if flight is not None:
        flight.await_push()
        pushed = {names[index]: array for index, array in flight.pushed.items()}
        saved_flight = SavedFlight(
            flight.version, flight.note.steps, flight.covered, flight.weight, pushed
        )
    residuals = syncer.final_residuals if syncer.ended else syncer.remote.core.residuals()
    return SavedPosition(
        position.steps,
        _digests(syncer),
        position.turn,
        position.into_turn,
        position.covered,
        position.weights,
        position.weighted,
        saved_flight,
        [SavedResiduals(*each) for each in residuals],
        syncer.view.synced_steps,
    )


def resume(syncer: Syncer, saved: SavedPosition) -> None:
    """Takes the model as it is for that of a checkpoint, which was saved at this position."""
    syncer.refresh_anchors()
    digests = _digests(syncer)
    syncer.position.weighted = None
    if digests == saved.anchors:
        _go_on(syncer, saved, answered=False)
    elif _was_answered(syncer, saved, digests):
        _go_on(syncer, saved, answered=True)
    elif _offer_model(syncer):
        syncer.position.steps = saved.steps
    elif _synced_steps(syncer, saved) > syncer.view.status.steps and syncer.view.status.version:
        _hand_back(syncer, saved.steps)
    else:
        _log.warning(
            "worker %d: the job has moved on since this checkpoint, so it takes the server's model",
            syncer.remote.worker_id,
        )
        syncer.position.steps = saved.steps
        # A server whose first round is still open, as when others resumed sooner, has no steps.
        syncer.adopt_server_model(keep_steps=not syncer.view.status.version)
        return
    if not syncer.remote.core.restore_residuals([(r.numbers, r.arrays) for r in saved.residuals]):
        _log.warning("the checkpoint's compression residuals do not fit, and are left out")


def take_loaded(syncer: Syncer, untouched: bool) -> None:
    """Gives the server weights that were loaded with no wrapper's state, or raises.

    As drift they would be run past, by the outer momentum.

    Args:
        untouched: Whether the worker has neither stepped nor resumed, so its model was the anchors.
    """
    trained, anchors, remote = syncer.trained, syncer.anchors, syncer.remote
    parameters = sorted(syncer.replica.parameters)
    if syncer.behind:  # so the server's model is about to replace whatever is there
        return
    if not untouched:
        loaded = trained.loaded and trained.is_swapped()
    elif trained.loaded:
        loaded = bool(anchors.unlike(anchors.of(parameters)))
    else:
        loaded = trained.is_replaced()
    if not loaded:
        return
    values = anchors.blank(list(range(len(syncer.replica.layout))))
    anchors.copy_model(values)
    if not _replace_model(syncer, anchors.bound(values).tensors):
        # Another worker that loaded the same may have been quicker, and pushed already.
        remote.retrying(lambda: remote.peek(anchors.bound(values)))
        if anchors.unlike({index: values[index] for index in parameters}):
            raise ValueError(
                "weights were loaded into the module after DiLoCo wrapped it, but the job has "
                "begun from others; to start from these, use a new server, and to resume, load "
                "the wrapper's state_dict() after them"
            )
    syncer.behind = True  # so that all the anchors are pulled
    syncer.catch_up()


def _digests(syncer: Syncer) -> list[str]:
    return list(map(syncer.anchors.digest, syncer.fragments.members))


def _was_answered(syncer: Syncer, saved: SavedPosition, digests: list[str]) -> bool:
    """Whether the server's one round since the checkpoint is that of the push then in flight."""
    flight, found = saved.flight, syncer.view.status
    return (
        flight is not None
        and found.version == flight.version
        and found.steps >= flight.steps
        and bool(flight.pushed) == syncer.schedule.by_clock
        and len(digests) == len(saved.anchors) > saved.turn
        and all(digests[p] == saved.anchors[p] for p in range(len(digests)) if p != saved.turn)
    )


def _go_on(syncer: Syncer, saved: SavedPosition, answered: bool) -> None:
    position, flight = syncer.position, saved.flight
    if answered:
        syncer.flight = _landed(syncer, saved)
    position.steps, position.weighted = saved.steps, saved.weighted
    position.covered, position.weights = list(saved.covered), list(saved.weights)
    position.turn = saved.turn if answered else syncer.view.due
    position.into_turn = saved.into_turn if position.turn == saved.turn else 0
    if flight is not None and not answered and saved.turn < len(saved.covered):
        position.covered[saved.turn] += flight.covered  # the server lacks that push
        position.weights[saved.turn] += flight.weight
    syncer.trained.note()
    syncer.behind = False
    syncer.written.update(*syncer.fragments.members)  # other ranks get the first one's model


def _landed(syncer: Syncer, saved: SavedPosition) -> Flight:
    """The flight of the checkpoint as it would have ended, with the anchors as its answer."""
    assert saved.flight is not None
    was, anchors, index = saved.flight, syncer.anchors, syncer.replica.layout.index
    answer = anchors.of(syncer.fragments.members[saved.turn])
    pushed = anchors.blank(sorted(index[name] for name in was.pushed))
    for name, array in was.pushed.items():
        np.copyto(pushed[index[name]], array, casting="no")
    note = SyncNote(was.steps, 0.0, False, None, "", {})
    flight = Flight(syncer.route, saved.turn, note, was.covered, was.weight, answer, pushed, [])
    flight.version, flight.done = was.version, True
    return flight


def _offer_model(syncer: Syncer) -> bool:
    """Gives the model to a server that has not stepped. Returns whether it was taken."""
    anchors = syncer.anchors
    if syncer.view.status.version:
        return False
    for members in syncer.fragments.members:
        anchors.copy_model(anchors.of(members))
    taken = _replace_model(syncer, anchors.tensors)
    syncer.refresh_anchors()
    if taken:
        syncer.adopt_server_model()
    return taken


def _synced_steps(syncer: Syncer, saved: SavedPosition) -> int:
    """Steps that the checkpoint's server surely had. Its worker was always somewhat ahead."""
    if saved.synced_steps is not None:
        return saved.synced_steps
    if saved.covered:
        return saved.steps - max(saved.covered) - (saved.flight.covered if saved.flight else 0)
    schedule = syncer.schedule
    return 0 if schedule.by_clock else saved.steps - schedule.turn_steps * schedule.fragments


def _hand_back(syncer: Syncer, steps: int) -> None:
    """Replaces a server's model that is older than the checkpoint's."""
    anchors, remote = syncer.anchors, syncer.remote
    for members in syncer.fragments.members:
        anchors.copy_model(anchors.of(members))
    position = JobPosition(0, steps, syncer.fragments.plan, 0, syncer.enrolment.began)
    if remote.retrying(lambda: remote.offer(anchors.tensors, position)):
        _log.warning(
            "worker %d: the server's model was older than this checkpoint, so it now has this one",
            remote.worker_id,
        )
    syncer.refresh_anchors()
    syncer.adopt_server_model()


def _replace_model(syncer: Syncer, values: Tensors) -> bool:
    """Makes the job begin from the module's `values`, unless it has begun."""
    remote = syncer.remote
    taken = remote.set_state(values, {})
    if taken and syncer.enrolment.began:
        remote.retrying(lambda: syncer.enrolment.declare_start(remote.core))
    return taken
