"""Write docs/api.md from the signatures and docstrings of the names that `expost` exports."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import expost

PATH = Path(__file__).parent.parent / "docs" / "api.md"
HEADER = """# Python API

Import these from `expost`. `scripts/api_reference.py` generates this page from their docstrings."""
# Other public methods serve the rest of the package, and can change.
METHODS = {
    "Decision": ["to_dict"],
    "Policy": ["load", "save"],
    "Router": ["route", "route_async", "route_all", "close"],
    "Scorer": ["load", "score", "score_candidates", "score_many", "score_prefixes", "close"],
}
SETTINGS_PAGES = {"Policy": "policy.md#keys", "TrainConfig": "scorer.md"}


def format_signature(name, function):
    """Return the call as the source declares it, without annotations."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(definition.args))
    prefix = "await " if isinstance(definition, ast.AsyncFunctionDef) else ""
    return f"`{prefix}{name}({parameters})`"


def format_docstring(item):
    """Convert a Google-style docstring to Markdown, with a list for each section."""
    text = re.sub(r"\n {8,}", " ", inspect.cleandoc(item.__doc__))
    text = re.sub(r"(?m)^ {4}([\w*, ]+): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n", r"\1:\n\n", text)
    return re.sub(r"(?m)^ {4}", "", text)


def format_entry(name):
    item, parts = getattr(expost, name), [f"## {name}"]
    if inspect.isfunction(item):
        parts.append(format_signature(name, item))
    elif name == "Router":
        parts.append(format_signature(name, item.__init__))
    parts.append(format_docstring(item))
    if name in SETTINGS_PAGES:
        parts.append(f"Its fields are the [documented keys]({SETTINGS_PAGES[name]}).")
    elif fields := getattr(item, "model_fields", None):
        defaults = {
            key: field.get_default(call_default_factory=True) for key, field in fields.items()
        }
        parts.append(f"Fields: {', '.join(f'`{key}={value}`' for key, value in defaults.items())}.")
    for method_name in METHODS.get(name, []):
        method, title = getattr(item, method_name), f"{name}.{method_name}"
        parts += [f"### {title}", format_signature(title, method), format_docstring(method)]
    return "\n\n".join(parts)


def build_reference():
    return "\n\n".join([HEADER, *map(format_entry, expost.__all__)]) + "\n"


if __name__ == "__main__":
    PATH.write_text(build_reference())
