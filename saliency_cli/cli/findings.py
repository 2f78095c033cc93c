"""The findings, a sentence each."""

from collections.abc import Sequence

from saliency_cli.cli.console import out, plain
from saliency_cli.store import paths
from saliency_cli.store.findings import Finding

_SHOWN = 6


def print_findings(findings: Sequence[Finding], note: str) -> None:
    if note or findings:
        out.print(plain("Findings: ", "bold") + plain(note or "the most harmful first."))
    for number, finding in enumerate(findings[:_SHOWN], 1):
        heading = f"{number}. For {finding.label}" + ", confirmed" * finding.confirmed
        example = finding.examples[0]
        where = f"{example.image} at {','.join(f'{edge:.0f}' for edge in example.box)}"
        out.print(plain(heading, "bold") + plain(f": {finding.sentence} See {where}."))
    if len(findings) > _SHOWN:
        out.print(f"{len(findings) - _SHOWN:,} more in {paths.FINDINGS}.")
