"""Prints the tables of parameters.md, from the shipped templates and their dataclasses: python -m docs.parameters"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from otx.api.entities.model_template import parse_model_template
from otx.api.parameters import NO_EFFECT, Declaration, declared
from otx.api.templates import TEMPLATE_FILE, shipped_folder

INTRODUCTION = """\
Each default is the most common one, and [Templates](#templates) lists the exceptions. Parameters marked † \
can also be set for a trained model. Those marked ‡ have no effect on PatchCore, PaDiM and \
`prompting-sam2-zero-shot`, which do not train by gradient: setting one there logs a warning.
"""


def reference() -> str:
    templates = map(parse_model_template, sorted(shipped_folder().glob(f"*/{TEMPLATE_FILE}")))
    leaves = {template.model_template_id: declared(template.default_settings()) for template in templates}
    variants: dict[tuple[str, ...], dict[str, Declaration]] = defaultdict(dict)  # by name, values and meaning
    idle_in: dict[str, list[str]] = defaultdict(list)
    for template, own in leaves.items():
        for name, leaf in own.items():
            if leaf.description == NO_EFFECT:
                idle_in[name].append(template)
            else:
                variants[name, _values(leaf), leaf.description][template] = leaf
    groups, old_names, changes = defaultdict(list), [], defaultdict(list)
    for (name, values, meaning), users in sorted(variants.items()):
        candidates = [template for template in leaves if template not in idle_in[name]]
        leaf, scope = next(iter(users.values())), _scope(list(users), candidates)
        if leaf.unused or leaf.stands_for:
            old_names.append([f"`{name}`", meaning.replace("Accepted for OTX 1.6, but has no", "No"), scope])
            continue
        ((usual, _),) = Counter(each.value for each in users.values()).most_common(1)
        for template in (template for template, each in users.items() if each.value != usual):
            changes[template].append(f"`{name.partition('.')[2]}` {_shown(users[template].value)}")
        group, _, short = name.partition(".")
        mark = "" if leaf.affects in ("TRAINING", "ARCHITECTURE") else " †"
        mark += " ‡" if idle_in[name] else ""
        groups[group].append([f"`{short}`{mark}", _shown(usual), values, meaning, scope])
    header = ["Parameter", "Default", "Values", "Meaning", "Templates"]
    sections = [_section(f"`{group}`", header, rows) for group, rows in groups.items()]
    differences = ([f"`{template}`", ", ".join(changes[template])] for template in leaves)
    sections.append(_section("Templates", ["Template", "Own defaults"], differences))
    sections.append(_section("Accepted for OTX 1.6", ["Parameter", "Meaning", "Templates"], old_names))
    return "\n".join([INTRODUCTION, *sections])


def _scope(users: Sequence[str], templates: Sequence[str]) -> str:
    others = [template for template in templates if template not in users]
    if not others:
        return "All"
    having, lacking = _patterns(users, others), _patterns(others, users)
    return having if len(having) <= len(lacking) + 8 else f"All but {lacking}"


def _patterns(chosen: Sequence[str], others: Sequence[str]) -> str:
    """Ids, each cut to the first words that none of the others has."""

    def shortest(template: str) -> str:
        starts = (template[: place + 1] for place, letter in enumerate(template) if letter == "-")
        return next((f"{start}*" for start in starts if not any(each.startswith(start) for each in others)), template)

    return ", ".join(f"`{pattern}`" for pattern, _ in groupby(map(shortest, chosen)))


def _values(leaf: Declaration) -> str:
    if leaf.options:
        return ", ".join(map(_shown, leaf.options))
    if leaf.type in (bool, str):
        return "true, false" if leaf.type is bool else "Text"
    limits = (f"{word} {_shown(limit)}" for word, limit in (("from", leaf.low), ("to", leaf.high)) if limit is not None)
    return " ".join(["Integer" if leaf.type is int else "Number", *limits])


def _shown(value: object) -> str:
    if isinstance(value, str):
        return f"`{value}`" if value else "Empty"
    return str(value).lower() if isinstance(value, int) else f"{value:g}"


def _section(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([f"## {title}", "", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


if __name__ == "__main__":
    sys.stdout.write(reference())
