"""Marks a suspect arm in the model cards of its published results.

A card is written before its run is evaluated, and may be written again afterwards. So the database job leaves its
findings in a record, and whichever job comes later applies them.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.store.layout import Store
from grpoflow.system.files import staged

_NOTE = re.compile(r"\n<!-- suspect -->\n.*?<!-- /suspect -->\n", re.DOTALL)


def _record(store: Store) -> Path:
    return store.root / "suspects.json"


def note_suspects(store: Store, by_run_key: Mapping[str, str]) -> None:
    """Record why each suspect run's arm is so, and bring every card up to date."""
    write_record(_record(store), {"runs": dict(by_run_key)})
    for arm, seed in store.study.runs:
        mark_cards(store, arm, seed)


def mark_cards(store: Store, arm: str, seed: int) -> None:
    """Add or remove the note in a run's card, and in its arm's if it is the first seed. The rest is the user's."""
    folders = [store.published(arm, seed), *([store.study.results / arm] if seed == store.study.seeds[0] else [])]
    with suppress(Damaged):
        reason = read_record(_record(store))["runs"].get(read_record(folders[0] / "run.json")["key"])
        # The reason may quote the policy, so it stands in a code block, where it is plain text.
        note = f"\n<!-- suspect -->\n**This arm may have gamed its reward.**\n\n    {reason}.\n\n<!-- /suspect -->\n"
        for card in (folder / "final" / "README.md" for folder in folders):
            with suppress(FileNotFoundError):
                text = card.read_text(encoding="utf-8", errors="surrogateescape")
                if (marked := _NOTE.sub("", text) + (note if reason else "")) != text:
                    with staged(card) as draft:
                        draft.write_text(marked, encoding="utf-8", errors="surrogateescape")
