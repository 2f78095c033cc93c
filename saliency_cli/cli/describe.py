"""Models and methods, in words."""

from collections.abc import Iterator

from saliency_cli.catalog import METHODS, METRICS, Method, Metric
from saliency_cli.cli.console import out, print_table
from saliency_cli.errors import first_few
from saliency_cli.store.card import ModelCard

Row = tuple[str, str]


def card_rows(card: ModelCard) -> Iterator[Row]:
    yield "Model", card.name
    yield "Weights", card.weights.source
    yield "Input", card.preprocessing_text
    head = "sigmoid on one logit" if card.outputs == 1 else card.head
    names = [name.partition(", ")[0] for name in card.classes]  # without their synonyms
    yield "Head", f"{head}, {len(names):,} classes: {first_few(names, 3)}"
    for layer in card.layers:
        grid = "x".join(map(str, layer.grid or ()))
        yield "Layer", layer.name + (f" ({grid}, {layer.channels} channels)" if grid else "")
    for note in card.notes:
        yield "Note", note


def print_methods() -> None:
    rows = [(name, method.cost, method.paper) for name, method in METHODS.items()]
    print_table(out, rows, "Method", "Cost per image", "Paper")
    out.print()
    rows = [(name, _better(metric), metric.summary) for name, metric in METRICS.items()]
    print_table(out, rows, "Metric", "Better", "Meaning")


def print_entry(name: str, entry: Method | Metric) -> None:
    if isinstance(entry, Method):
        rows = [(entry.title, entry.summary), ("Cost", entry.cost), ("Paper", entry.paper)]
    else:
        rows = [(name, entry.summary), ("Better", _better(entry))]
    for key, option in entry.options.items():
        rows.append((f"{name}.{key}", f"{option.help}; {option.allowed}; default {option.default}"))
    print_table(out, rows if entry.options else [*rows, ("Options", "none")])


def _better(metric: Metric) -> str:
    return "higher" if metric.higher_is_better else "lower"
