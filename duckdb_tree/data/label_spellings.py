"""Detection of class labels that are probably spellings of one label."""

import re
import unicodedata
from collections.abc import Iterable

_OUTER_PUNCTUATION = " .,;:!'\""  # signs such as + and < distinguish labels


def normalize_label(label: str) -> str:
    """Remove letter case, invisible characters, repeated whitespace, and outer whitespace and punctuation."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    visible = "".join(character for character in folded if unicodedata.category(character) != "Cf")
    text = " ".join(visible.split())
    if re.match(r"\.\d", text):  # .5 is not 5
        text = f"0{text}"
    return text.strip(_OUTER_PUNCTUATION) or text


def group_spellings(labels: Iterable[str]) -> list[list[str]]:
    """Return each sorted group of two or more distinct `labels` that normalize to the same text."""
    groups: dict[str, list[str]] = {}
    for label in sorted(labels):
        groups.setdefault(normalize_label(label), []).append(label)
    return [group for group in groups.values() if len(group) > 1]
