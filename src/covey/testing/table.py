"""The table of which parts combine. `python -m covey.testing.table` runs the battery and prints it."""

import itertools
from collections.abc import Mapping

from covey.testing.catalogue import PARTS
from covey.testing.trial import Verdict, try_together

Pair = tuple[str, str]

PAIRS: list[Pair] = list(itertools.combinations(PARTS, 2))


def table(verdicts: Mapping[Pair, Verdict]) -> str:
    """As Markdown. A row leaves out the parts that want the same slot."""
    reasons: dict[str, int] = {}
    works = sum(not (verdict.refusal or verdict.failure) for verdict in verdicts.values())
    lines = ["| Part | Works with | Refused with |", "|---|---:|---|"]
    for name in PARTS:
        partners = {pair[pair[0] == name]: verdict for pair, verdict in verdicts.items() if name in pair}
        refused: dict[str, list[str]] = {}
        for partner, verdict in partners.items():
            reason = f"FAILS: {verdict.failure}" if verdict.failure else verdict.refusal.partition(". ")[2]
            if reason and not reason.startswith("A plan has one"):
                refused.setdefault(reason, []).append(partner)
        cell = "; ".join(
            f"{', '.join(names)} ({reasons.setdefault(reason, len(reasons) + 1)})"
            for reason, names in refused.items()
        )
        count = sum(not (verdict.refusal or verdict.failure) for verdict in partners.values())
        lines.append(f"| {name} | {count} | {cell} |")
    notes = [f"{number}. {reason}" for reason, number in reasons.items()]
    return "\n".join([f"Of {len(verdicts)} pairs, {works} work together.", "", *lines, "", *notes, ""])


if __name__ == "__main__":
    print(table({pair: try_together(*(PARTS[name] for name in pair)) for pair in PAIRS}), end="")
