"""What `gradpool serve` tells a newcomer: its flags in sections, and the remedies for mistakes."""

import click

from ..._transport import Address
from .. import access
from ..failures import TerseCommand

# Each section of the help, by the flag that begins it.
_SECTIONS = {
    "--bind": "Address",
    "--checkpoint": "Keeping work",
    "--init": "The first model",
    "--workers": "Rounds",
    "--optimizer": "Optimizer",
    "--staleness-limit": "Contributions",
    "--token-file": "Access",
    "--metrics": "Watching",
    "--help": "Help",
}
REMEDIES = access.TOKEN_REMEDY | {
    r"option\W+(-p|--(port|host|addr|address|listen|ip))\b|extra arguments? \((\S*:)?\d+\b": (
        "use --bind HOST:PORT, as in --bind 127.0.0.1:5000, or 0.0.0.0:5000 for other machines"
    ),
    r"extra argument": "give a first model with --init, or a job to resume with --checkpoint",
    r"option\W+--learning.rate": "use --lr",
}
WORDING = {
    "num_nodes": "--workers",
    "expected_updates_per_round": "--quorum",
    "min_updates_per_round": "--min-updates",
    "round_timeout": "--round-timeout",
    "lost_after": "--lost-after",
    "deterministic=True": "--deterministic",
    "repeats": "--repeats",
    "clip_grad_norm": "--clip-grad-norm",
    "optimizer=": "--optimizer",
    "pass journal=False": "pass --no-journal",
    "leave out journal=False": "leave out --no-journal",
    "standby=True": "--standby",
    "takeover_after": "--takeover-after",
    "needs checkpoint=": "needs --checkpoint",
    "token=": "--token-file",
    "deny_workers": "--deny-worker",
    "insecure=True": "--insecure",
    "Address already in use": "Address already in use; stop what holds it, or choose another port",
}


class SectionedCommand(TerseCommand):
    """Lists its options under the headings of `_SECTIONS`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if heading := _SECTIONS.get(max(option.opts, key=len)):
                rows = sections[heading] = []
            rows.extend(filter(None, [option.get_help_record(ctx)]))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


def about_a_free_port(bound: Address) -> str:
    """For the log of a server that was given no port, and listens at `bound`."""
    if bound.host in ("0.0.0.0", "::"):
        reach = f"workers connect to this machine's name or IP address, at port {bound.port}"
    elif bound.host == "127.0.0.1":
        reach = (
            f"workers on this machine connect to {str(bound)!r}, and others need "
            f"--bind 0.0.0.0:{bound.port} and a token"
        )
    else:
        reach = f"workers connect to {str(bound)!r}"
    return f"took a free port, which --bind {bound} would keep across restarts; {reach}"
