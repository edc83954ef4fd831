"""Finds code that rotates part of a tensor and puts it back, so that the kernel can do the whole.

    rot, rest = x[..., :n], x[..., n:]
    rot = rotate(rot, cos, sin)              ->  x = rotate(x, cos, sin, _pe_part=(CHANNELS, n, 1))
    x = torch.cat((rot, rest), dim=-1)

    x[:, :, n:] = rotate(x[:, :, n:], t)     ->  x = rotate(x, t, _pe_part=(TOKENS, n, 1))

The last number counts the tensors that rotate. ``runtime.rotate`` takes the keyword.
"""

import ast
import re
from typing import Any

from pe_kernels.hf.fusion import syntax

KEYWORD, CHANNELS, TOKENS = "_pe_part", "channels", "tokens"
_SPLIT = re.compile(r"(\w+), (\w+) = \((\w+)\[\.\.\., :([\w.]+)\], \3\[\.\.\., \4:\]\)")
_TAIL = re.compile(r"(\w+)\[:, :, ([\w.]+):\]")


def merge(tree: ast.FunctionDef, scope: syntax.Scope) -> None:
    """Rewrites ``tree`` in place."""
    for node in ast.walk(tree):
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            for statement in list(block) if isinstance(block, list) else ():
                if isinstance(statement, ast.Assign) and scope.is_rotation(statement.value):
                    _merge_channels(tree, block, statement)  # type: ignore[arg-type]
                    _merge_tokens(tree, statement)


def _merge_channels(tree: ast.FunctionDef, block: list[ast.stmt], statement: Any) -> None:
    at, results = block.index(statement), [x.id for x in syntax.names(statement, ast.Store)]
    count, call = len(results), statement.value
    splits: Any = [_SPLIT.fullmatch(ast.unparse(x)) for x in block[max(at - count, 0) : at]]
    if not 0 < len(splits) == count or not all(splits) or len({x[4] for x in splits}) > 1:
        return
    cats = [f"{x[3]} = torch.cat(({x[1]}, {x[2]}), dim=-1)" for x in splits]
    uses = [each.id for each in syntax.names(tree, ast.Load)]
    if (
        [x[1] for x in splits] == results == list(map(ast.unparse, call.args[:count]))
        and cats == list(map(ast.unparse, block[at + 1 : at + 1 + count]))
        and all((uses.count(x[1]), uses.count(x[2])) == (2, 1) for x in splits)
    ):
        block[at - count : at + 1 + count] = [statement]
        _replace(statement, [x[3] for x in splits], CHANNELS, splits[0][4])


def _merge_tokens(tree: ast.FunctionDef, statement: Any) -> None:
    target = ast.unparse(statement.targets[0])
    if not (tail := _TAIL.fullmatch(target)) or len(statement.targets) > 1:
        return
    # Another name for the tensor, or for a view of it, would see the write.
    for other in ast.walk(tree):
        if (
            isinstance(other, ast.Assign)
            and other is not statement
            and other.lineno < statement.lineno
        ):
            read = re.search(rf"\b{tail[1]}\b(?!\.(shape|dtype|device))", ast.unparse(other.value))
            if read and list(map(ast.unparse, other.targets)) != [tail[1]]:
                return
    if list(map(ast.unparse, statement.value.args[:1])) == [target]:
        _replace(statement, [tail[1]], TOKENS, tail[2])


def _replace(statement: Any, names: list[str], kind: str, edge: str) -> None:
    listed = ", ".join(names)
    new: Any = ast.parse(
        f"{listed} = _({listed}, {KEYWORD}=({kind!r}, {edge}, {len(names)}))"
    ).body[0]
    for node in ast.walk(new):
        ast.copy_location(node, statement)
    statement.targets = new.targets
    statement.value.args[: len(names)] = new.value.args
    statement.value.keywords += new.value.keywords
