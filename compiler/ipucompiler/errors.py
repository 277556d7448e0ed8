"""The one exception that users see, and help with wording it."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """A failure that the user caused and can fix. The message says what, where and what to do next."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a misspelt word to the nearest valid one."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"Did you mean {nearest[0]!r}?" if nearest else "There are none to choose from."


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a model cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
