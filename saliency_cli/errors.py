"""Errors that a user can act on. Each message names the cause and the remedy."""

import contextlib
import difflib
import importlib
import logging
import re
from collections.abc import Iterable, Iterator
from types import ModuleType

_FLAGS = re.compile(r"`--([a-z-]+) ([^`]+)`|`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)")


def in_python_terms(message: str) -> str:
    """Messages are written with flags, such as --layer or `--gpus none`. Python callers give keywords."""

    def keyword(match: re.Match[str]) -> str:
        if not (flag := match[1] or match[3]):
            return match[0]  # a command to type
        name = flag.replace("-", "_")
        if name.startswith("no_"):
            return f"`{name.removeprefix('no_')}=False`"
        return (
            f"`{name}={int(match[2]) if match[2].isdecimal() else match[2]!r}`" if match[2] else f"`{name}`"
        )

    return _FLAGS.sub(keyword, message)


def warn(message: str) -> None:
    """Log a warning in Python's terms. The record keeps the command line's as `with_flags`."""
    logging.getLogger("saliency_cli").warning("%s", in_python_terms(message), extra={"with_flags": message})


def with_flags(record: logging.LogRecord) -> str:
    return getattr(record, "with_flags", None) or record.getMessage()


class SaliencyError(Exception):
    """The run cannot go on. `message` is in the command line's terms, and str() in Python's."""

    exit_code = 1

    @property
    def message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return in_python_terms(self.message)


class UsageError(SaliencyError, ValueError):
    """The request itself is wrong: a flag, a config file, an argument."""

    exit_code = 2


class BadSetting(UsageError):
    """In two parts, so that the command line can name the flag or the file in place of the key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    @property
    def message(self) -> str:
        return f"{self.key}: {self.problem}"


class ImageError(Exception):
    """One image failed. It becomes a manifest record, and the run goes on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choices closest to a mistyped word, or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    folded = word.casefold()
    close = [choice for choice in by_folded if folded in choice.split()]  # "tiger cat" before "cart"
    close += [choice for choice in difflib.get_close_matches(folded, by_folded, n=4) if choice not in close]
    close += [choice for choice in by_folded if folded and folded in choice and choice not in close]
    return f" Did you mean {', '.join(repr(by_folded[c]) for c in close[:5])}?" if close else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Iterable[str], most: int = 4) -> str:
    listed = list(items)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def gist(error: BaseException) -> str:
    """One line of another library's exception."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}".rstrip(".: ")


@contextlib.contextmanager
def reported_as(problem: str, remedy: str, kind: type[SaliencyError] = SaliencyError) -> Iterator[None]:
    """An exception from others' code becomes one of ours: "problem (its gist). remedy"."""
    try:
        yield
    except SaliencyError:
        raise
    except Exception as error:
        raise kind(f"{problem} ({gist(error)}). {remedy}") from error


def blaming_the_model() -> contextlib.AbstractContextManager[None]:
    return reported_as("The model failed", "Add -v for the traceback.")


def import_extra(module: str, extra: str) -> ModuleType:
    remedy = f"In the saliency-cli checkout, run: pip install '.[{extra}]'"
    with reported_as(f"This needs the '{extra}' extra", remedy):
        return importlib.import_module(module)
