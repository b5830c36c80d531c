"""What reading had to change, leave out or refuse, so that none of it happens silently."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    """`count` cases of `what` in one file. A fatal finding stops training."""

    what: str
    file: str
    detail: str = ""
    count: int = 1
    fatal: bool = False

    @property
    def place(self) -> str:
        return f"{self.file} ({self.detail})" if self.detail else self.file


def by_kind(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Findings grouped by `what`, the fatal kinds first."""
    groups = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: not finding.fatal):
        groups[finding.what].append(finding)
    return dict(groups)


def summarise(findings: Iterable[Finding], files_named: int = 3) -> list[str]:
    """One line for each kind of finding, with its total and its first few files."""
    lines = []
    for what, group in by_kind(findings).items():
        places = [finding.place for finding in group[:files_named]]
        if len(group) > files_named:
            places.append(f"{len(group) - files_named:,} more files")
        lines.append(f"{what}: {sum(finding.count for finding in group):,}, in {', '.join(places)}")
    return lines
