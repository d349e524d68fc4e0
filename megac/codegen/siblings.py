"""Give one copy of the code to products of a phase that differ only in where things lie, as q, k and v do.

A layer's code is read once a pass. Beyond about 128 KB it outgrows the instruction caches, and runs at half speed.
"""

from collections.abc import Sequence
from dataclasses import replace

from megac.codegen.formula import Formula
from megac.codegen.ops import OpCode

_OF_THE_LARGEST = ("MOST_ROWS", "HELD")  # the constants that follow from the sizes of the tasks


def siblings(codes: Sequence[OpCode]) -> list[list[int]]:
    """The places of a phase's ops, in groups."""
    groups: dict[object, list[int]] = {}
    for place, code in enumerate(codes):
        constants = [item for item in code.constants.items() if item[0] not in _OF_THE_LARGEST]
        formulas = [replace(f, operands=[replace(x, address="") for x in f.operands]) for f in code.formulas]
        key = repr((constants, code.types, formulas)) if code.function == "product" else place
        groups.setdefault(place if code.constants.get("CHOSEN") else key, []).append(place)
    return list(groups.values())


def merged(codes: Sequence[OpCode]) -> OpCode:
    """Wherever they differ, the task's `sibling` chooses."""
    largest = max(codes, key=lambda code: int(str(code.constants.get("MOST_ROWS", 0))))
    return replace(
        largest,
        formulas=[_formula(same) for same in zip(*(code.formulas for code in codes), strict=True)],
        tag=_either([code.tag for code in codes]),
        functions={name: _either([code.functions[name] for code in codes]) for name in largest.functions},
        words={name: _either([code.words[name] for code in codes], "sibling") for name in largest.words},
    )


def _formula(formulas: Sequence[Formula]) -> Formula:
    operands = zip(*(formula.operands for formula in formulas), strict=True)
    return replace(formulas[0], operands=[replace(x[0], address=_either([y.address for y in x])) for x in operands])


def _either(texts: list[str], sibling: str = "c.sibling") -> str:
    if len(set(texts)) == 1:
        return texts[0]
    return f"({''.join(f'{sibling} == {k} ? {text} : ' for k, text in enumerate(texts[:-1]))}{texts[-1]})"
