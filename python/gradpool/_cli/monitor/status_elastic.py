"""An elastic job's members and their comings and goings, drawn for a terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from ..._base.wording import printable
from ..._protocol.stats import ElasticStats
from .status_progress import progress_table

_MOST_EVENTS = 8
_STYLES = {"connected": "green", "joined": "green", "left": "dim", "lost": "bold red"}


def elastic_tables(stats: ElasticStats, rows: int) -> list[Text | Table]:
    """A summary, at most `rows` members, the lost ones first, and the latest events."""
    state = "finished" if stats.finished else f"{len(stats.members)} members"
    waiting = f", {stats.waiting} waiting to join" if stats.waiting else ""
    shown: list[Text | Table] = [Text(f"elastic job: step {stats.steps:,}, {state}{waiting}")]
    if stats.members:
        shown.append(members := _table("rank", "host", "pid", "step", "state"))
        listed = sorted(stats.members, key=lambda member: member.state != "lost")[:rows]
        for each in listed:
            cells = each.rank, printable(each.host), each.pid, f"{each.steps:,}"
            members.add_row(*map(Text, map(str, cells)), Text(each.state, _STYLES[each.state]))
        if len(stats.members) > rows:
            members.caption = f"and {len(stats.members) - rows:,} more; --json lists them"
        shown.append(progress_table("rank", {each.rank: each for each in listed}))
    if stats.events:
        shown.append(events := _table("seconds ago", "step", "host", "pid", "event"))
        for event in stats.events[-_MOST_EVENTS:]:
            what = f"{event.seconds_ago:,.0f}", f"{event.steps:,}", printable(event.host), event.pid
            events.add_row(*map(Text, map(str, what)), Text(event.what, _STYLES[event.what]))
    return shown


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, caption_justify="left")
