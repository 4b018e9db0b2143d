"""The errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Literal


class TorchlensError(Exception):
    """Base of every error that torchlens raises on purpose."""

    prefix = ""  # where it happened, for a caller to fill in

    def __str__(self) -> str:
        return self.prefix + super().__str__()


class InputError(TorchlensError, ValueError):
    """An argument, file or setting is wrong or ambiguous."""


class SplitError(InputError):
    """A fault of the splits with these indices. A caller that knows their files can give its own remedy."""

    def __init__(
        self,
        cause: Literal["bad pixels", "units", "polarization", "shared noise", "spectra", "taper"],
        splits: tuple[int, ...],
        finding: str,
        remedy: str,
    ) -> None:
        super().__init__(cause, splits, finding, remedy)
        self.cause, self.splits, self.finding, self.remedy = cause, splits, finding, remedy

    def __str__(self) -> str:
        return f"{self.prefix}{self.finding} {self.remedy}"


class ResourceError(TorchlensError, RuntimeError):
    """The machine cannot do the job: no such device, too little memory, a missing package."""


class ConvergenceError(TorchlensError, RuntimeError):
    """A solver diverged or ran out of steps, so there is no result."""


def choose(what: str, name: object, valid: Iterable[str]) -> str:
    """The valid name that `name` spells, in any letter case; else an error with the nearest one."""
    names = {option.lower(): option for option in valid}
    key = str(name).strip().lower()
    if key in names:
        return names[key]
    nearest = difflib.get_close_matches(key, names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    raise InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names.values())}.")
