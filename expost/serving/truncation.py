"""Detect an edit whose missing settings an incomplete write could explain.

An unfinished write lacks its end. So a key or rule that is missing from a section that is closed,
by a bracket or by a later key, was removed on purpose.
"""

import ast
from collections import Counter
from typing import Any

import yaml

from expost.data.columns import normalize_name
from expost.router.policy.config import Policy

# Every other key counts as protective.
UNPROTECTIVE_KEYS = {"version", "messages", "wave", "max_samples"}


def has_end_marker(content: bytes) -> bool:
    """Return whether the last line is `...`, which is valid in YAML and in Python."""
    return content.rstrip().endswith(b"\n...")


def find_dropped_setting(current: Policy, edited: Policy, content: bytes) -> str | None:
    """Name a protective setting of `current` that may have been cut off the end of `content`.

    Args:
        current: The policy in force.
        edited: The policy parsed from `content`.
        content: The edited file.
    """
    old: Any = current.model_dump(exclude_defaults=True, exclude=UNPROTECTIVE_KEYS)
    new: Any = edited.model_dump(exclude_unset=True)
    node = yaml.compose(content, yaml.SafeLoader)
    keys: list[str] = []
    while isinstance(node, yaml.MappingNode) and not node.flow_style:
        for key in old:
            if key not in new:
                return ".".join([*keys, key])
        key_node, node = node.value[-1]
        key = key_node.value if key_node.value in old else normalize_name(key_node.value)
        if key not in old:
            return None
        keys.append(key)
        old, new = old[key], new[key]
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        for number, item in enumerate(old, 1):
            if not any(_is_preserved(item, edited_item) for edited_item in new):
                return f"item {number} of {'.'.join(keys)}"
    elif isinstance(node, yaml.ScalarNode) and _may_be_cut(node, content, old, new):
        return f"the value of {'.'.join(keys)}"
    return None


def _may_be_cut(node: yaml.ScalarNode, content: bytes, old: Any, new: Any) -> bool:
    if old == new or new is None or node.style in ("'", '"'):
        return False
    if isinstance(old, int | float) and isinstance(new, int | float):
        # Missing digits make a number smaller.
        return new < old and content.endswith(node.value.encode())
    return node.style is not None or not content.endswith(b"\n")


def _is_preserved(old: Any, new: Any) -> bool:
    """Return whether the list item `new` is `old`, or is a rule that is evidently stricter."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, old_value in old.items():
            new_value = new.get(key)
            if key == "name" or new_value is None:
                continue
            if key in ("max_length", "max_repetition"):
                return bool(new_value <= old_value)
            if key == "min_length":
                return bool(new_value >= old_value)
            if key == "forbid" and new_value.startswith(f"{old_value}|"):
                return True
        return all(new.get(key) == value for key, value in old.items() if key != "name")
    return bool(old == new)


def find_dropped_code(current: bytes, edited: bytes) -> str | None:
    """Name a part of the Python source `current` that may have been cut off `edited`."""
    if edited == current:
        return None
    if not edited.endswith(b"\n"):
        return "the end of its last line"
    if _count_statements(ast.parse(current)) - _count_statements(ast.parse(edited)):
        return "a statement"
    return None


def _count_statements(node: ast.AST, scope: tuple[str, ...] = ()) -> Counter[tuple[str, ...]]:
    """Count statements by nesting, type and the name that they define or call."""
    counts: Counter[tuple[str, ...]] = Counter()
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.expr() | ast.Expr(value=ast.Constant()):
                continue
            case ast.Assign(targets=[target, *_]) | ast.AugAssign(target=target):
                name = ast.unparse(target)
            case ast.Expr(value=call):
                name = ast.unparse(call)
            case _:
                name = getattr(child, "name", None) or ""
        child_scope = (*scope, type(child).__name__, name)
        if isinstance(child, ast.stmt):
            counts[child_scope] += 1
        counts.update(_count_statements(child, child_scope))
    return counts
