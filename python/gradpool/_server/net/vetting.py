"""Decides from the ranks' reports whether a newcomer and an elastic job can dial each other.

The server's own view would say little: ranks may share a private network that it is outside. So a
*sponsor* on another machine probes the newcomer's port. That is a member, whose own port the
newcomer probes in turn, or before there are any, another newcomer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..._base.wording import printable
from ..._protocol.elastic import RankAddress, RankReport
from ..._transport import is_loopback


class Check(NamedTuple):
    """That one rank can reach another."""

    prober: RankReport
    target: RankReport

    @property
    def result(self) -> str | None:
        """None until it is known; then "", or why it cannot."""
        return self.prober.probed.get(self.target.id) if self.target.answers else None

    @property
    def address(self) -> RankAddress:
        """Others reach a rank that knows only loopback at the server's machine."""
        host, port = self.target.address.host, self.target.address.port
        return RankAddress("" if is_loopback(host) else host, port)

    def refusal(self, newcomer: RankReport) -> str:
        where = printable(f"{self.address.host or 'the server'}:{self.address.port}")
        remedy = 'Elastic(advertise="host:port"), with an address and an open port that lead to it'
        if self.target is newcomer:
            return (
                f"the elastic job's rank on {printable(self.prober.host)} cannot reach this one at "
                f"{where} ({printable(self.result or '')}); behind NAT or a firewall, pass {remedy}"
            )
        return (
            f"this rank cannot reach the elastic job's rank on {printable(self.target.host)} at "
            f"{where} ({printable(self.result or '')}); behind NAT or a firewall, that rank needs "
            f"{remedy}"
        )


def checks_for(
    newcomers: list[RankReport], members: Iterable[RankReport]
) -> dict[str, list[Check]]:
    """What each newcomer, by its id, must pass. Ranks on one machine need to pass nothing."""
    if not newcomers:
        return {}
    by_machine: dict[tuple[str, str], RankReport] = {}
    for member in members:
        by_machine.setdefault(_machine(member), member)
    founding = not by_machine
    for newcomer in newcomers if founding else ():
        by_machine.setdefault(_machine(newcomer), newcomer)
    checks = {}
    for newcomer in newcomers:
        others = (each for machine, each in by_machine.items() if machine != _machine(newcomer))
        # One that comes back has been linked before, and may only have been cut off for a while.
        if newcomer.generation is None and (sponsor := next(others, None)) is not None:
            there = [] if founding else [Check(newcomer, sponsor)]
            checks[newcomer.id] = [Check(sponsor, newcomer), *there]
    return checks


def _machine(report: RankReport) -> tuple[str, str]:
    return report.host, "" if is_loopback(report.address.host) else report.address.host
