"""JSON, YAML and Python's literals, within limits that keep a wrong file from taking all memory."""

import ast
import contextlib
import json
import re
from typing import Any

from saliency_cli.errors import UsageError, gist
from saliency_cli.inputs.textfiles import MB

_MOST_VALUES = 5_000_000
_MOST_LITERAL = 2 * MB  # Python's parser takes over a hundred times the text's size
_MOST_YAML = MB // 2  # PyYAML's reads about 100,000 values in five seconds
_TOO_DEEP = "it is nested too deeply. Give a plain list or mapping."


def looks_like_json(text: str) -> bool:
    return re.match(r"""\s*[\[{(][\s\[{(]*["']""", text) is not None


def parse_json(text: str) -> Any:
    """JSON, a list for JSON Lines, or a list or dict as Python prints it."""
    if sum(map(text.count, ",[{")) > _MOST_VALUES:
        raise UsageError(f"it is over the limit of {_MOST_VALUES:,} JSON values. Give a table as CSV.")
    try:
        return json.loads(text)
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if error.msg == "Extra data":
                return [json.loads(line[0]) for line in re.finditer(r"\S.*", text)]
            if len(text) <= _MOST_LITERAL:
                return ast.literal_eval(text.strip())
        start = max(text.rfind("\n", 0, error.pos) + 1, error.pos - 40)
        line = text[start : start + 60].partition("\n")[0].strip()
        raise UsageError(f"line {error.lineno} is not valid JSON: {line!r} ({error.msg}).") from None
    except ValueError as error:  # a number of thousands of digits
        raise UsageError(f"it is not valid JSON ({gist(error)}).") from None


def parse_yaml(text: str) -> Any:
    """Every value stays text, so that a class may be called `no` or `007`."""
    import yaml

    if len(text) > _MOST_YAML:
        raise UsageError(f"it is over the limit of {_MOST_YAML / MB} MB for YAML. Write one name per line.")
    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"line {line} is not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise UsageError(f"it is not valid YAML ({gist(error)}).") from None
