"""Which column, plane or HDU of a file holds which component."""

import re
from collections.abc import Sequence

from torchlens.errors import InputError, choose

Columns = Sequence[int | str]

SYNONYMS = {"T": "I", "TEMP": "I", "TEMPERATURE": "I", "INTENSITY": "I", "SIGNAL": "I"}
SYNONYMS |= {"GRAD": "E", "GRADIENT": "E", "CURL": "B"}
DIAGONAL = {"II": "I", "TT": "I", "QQ": "Q", "UU": "U"}
FILLER = re.compile("STOKES|POLARI[SZ]ATION|POL|MAP|ALM")
WEIGHT = re.compile("COV|VAR|WEI|WGT")
NO_SKY = re.compile("HIT|OBS|MASK|ERR|SIGMA|RMS|NOISE")
UNNAMED = re.compile(r"(COL|COLUMN|FIELD|UNKNOWN|XTENSION|F|MAP|ALM)?[\s_]*\d*", re.IGNORECASE)


def find_column(names: Sequence[str], column: int | str) -> int:
    """The index of a column given by index or by name. A name "HDU/COLUMN" may leave out its HDU."""
    if isinstance(column, str):
        if not any(names):
            raise InputError(f"No column has a name. In place of {column!r} give an index, counted from 0.")
        short = [name.rpartition("/")[2].lower() for name in names]
        if short.count(column.lower()) == 1:
            return short.index(column.lower())
        return names.index(choose("column", column, filter(None, names)))
    if not 0 <= column < len(names):
        raise InputError(f"There is no column {column}: the file has {len(names)}, counted from 0.")
    return int(column)


def components(names: Sequence[str], letters: str, weights: bool = False) -> dict[str, int]:
    """Where each of `letters`, "IQU" or "TEB", lies. Those that are absent or ambiguous are left out."""
    if all(UNNAMED.fullmatch(name) for name in names):
        # Six weights would be a covariance, whose order differs between codes. Only maps have extras.
        if len(names) > 3 and (weights or letters == "TEB"):
            return {}
        order = letters[1:] if len(names) == 2 else letters
        return dict(zip(order, range(len(names)), strict=False))
    found = {}
    for letter in letters:
        ranks = [_rank(name, SYNONYMS.get(letter, letter), weights) for name in names]
        if max(ranks) and ranks.count(max(ranks)) == 1:
            found[letter] = ranks.index(max(ranks))
    return found or ({letters[0]: 0} if len(names) == 1 else {})


def _rank(name: str, letter: str, weights: bool) -> int:
    """How well a name says that it holds this component; 0 if it does not."""
    words = re.findall("[A-Z]+|[0-9]+", FILLER.sub(" ", name.upper().rpartition("/")[2]))
    is_weight = bool(WEIGHT.search(name.upper())) or any(word in DIAGONAL for word in words)
    if letter not in [(SYNONYMS | DIAGONAL).get(word, word) for word in words] or NO_SKY.search(name.upper()):
        return 0
    if is_weight:
        return 3 if weights else 0
    return 2 if len(words) == 1 else 1


def listing(names: Sequence[str]) -> str:
    return ", ".join(names) if any(names) else f"{len(names)} unnamed"


def select(
    names: Sequence[str],
    letters: str,
    wanted: str,
    columns: Columns | None,
    option: str,
    weights: bool = False,
) -> list[int]:
    """The planes of the `wanted` components: the user's `columns`, or else those that the names point to."""
    if columns is not None:
        chosen = [find_column(names, column) for column in columns]
        if len(chosen) == len(letters):
            chosen = [chosen[letters.index(letter)] for letter in wanted]
        if len(chosen) != len(wanted) or (len(set(chosen)) < len(chosen) and not weights):
            raise InputError(f"{option} must give a different column for each of {', '.join(wanted)}.")
        return chosen
    found = components(names, letters, weights)
    if missing := [letter for letter in wanted if letter not in found]:
        raise InputError(
            f"Cannot tell which column holds {' and '.join(missing)}; there are: {listing(names)}. "
            f"Give those of {', '.join(wanted)} with {option}, by name or counted from 0, or change `fields`."
        )
    return [found[letter] for letter in wanted]


def letters_of(fields: str, letters: str) -> str:
    """Those of "IQU" or "TEB" that are in use."""
    return {"T": letters[0], "P": letters[1:], "TP": letters}[choose("fields", fields, ("T", "P", "TP"))]
