"""Tells a model's family from its chat template and tokenizer. A model's name proves nothing."""

from collections.abc import Mapping, Sequence

from raysponse.formats.spelling.builtin_families import FAMILIES, HERMES
from raysponse.formats.spelling.family import Family


def detect(template: str, added_tokens: Mapping[str, int], families: Sequence[Family] = FAMILIES) -> Family:
    """The first family whose marks the model has. With none it is Hermes, in whose form the prompt lists tools."""
    # The template alone goes first: a tokenizer is shared with siblings, and has markers that this model never learned.
    for tokens in ((), added_tokens):
        for family in families:
            if family.marks and all(mark in template or mark in tokens for mark in family.marks):
                return family
    return HERMES


def evidence(family: Family, template: str) -> str:
    """Why `detect` chose it, for people."""
    if not family.marks or (family.name == HERMES.name and not all(mark in template for mark in family.marks)):
        return "nothing in its template marks another"
    where = "template" if all(mark in template for mark in family.marks) else "template or tokenizer"
    return f"its {where} has {' and '.join(family.marks)}"
