"""Other people's names, made safe to print and store."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence

LEAST_LIKENESS = 0.6
HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
# Control characters, line and direction overrides, and the surrogates that stand for bytes which are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode().replace(r"\udc", r"\x"), text)


def composed(text: str) -> str:
    """macOS writes é as two characters in file names, and spreadsheets write it as one."""
    return unicodedata.normalize("NFC", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def listed(names: Collection[str], limit: int = 20, between: str = ", ") -> str:
    shown = between.join(map(printable, list(names)[:limit]))
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def near_matches(name: str, known: Collection[str], most: int = 3) -> list[str]:
    typed = composed(name).casefold()
    likeness = {each: difflib.SequenceMatcher(None, composed(each).casefold(), typed).ratio() for each in known}
    return [each for each in sorted(known, key=lambda each: -likeness[each])[:most] if likeness[each] >= LEAST_LIKENESS]


def spreadsheet_text(cell: str) -> str:
    """A leading tab keeps a spreadsheet from running a name as a formula, and Imago's own reader drops it."""
    return f"\t{cell}" if cell.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-[\d.]+", cell) else cell


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with the first column to the left and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in cells]


def format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def cause(error: BaseException) -> str:
    """One line about an error, without the parts of a URL that can hold a secret."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return printable(without_secrets(" ".join(text.partition("\n\n")[0].split())))[:400]


def without_secrets(text: str) -> str:
    return re.sub(r"(\w+://)(?:[^\s/]*@)?([^\s?#]*)\S*", r"\1\2", text)
