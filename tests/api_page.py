"""Writes docs/api.md from the public docstrings."""

import inspect
import pathlib
import re
import textwrap

import jax_seqops
import jax_seqops.equinox
import jax_seqops.linen
import jax_seqops.nnx

PAGE = pathlib.Path(__file__).parents[1] / "docs/api.md"
METHODS = (
    "__call__",
    "from_params",
    "from_arpa",
    "from_words",
    "output_lengths",
    "gate",
    "initialize_carry",
)
MODULES = [
    jax_seqops,
    *(getattr(jax_seqops, name) for name in ("interop", "compat", "nnx", "linen", "equinox")),
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}


def signature(name, function, leave_out=()):
    """Without annotations, and with `...` for a default that is an object."""

    def bare(parameter):
        is_plain = isinstance(parameter.default, int | float | str | tuple | None)
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    given = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature(bare(p) for p in given if p.name not in leave_out)}"


def as_markdown(docstring):
    """Lists the arguments, and fences the example."""
    parts = re.split(r"(?m)^(Args|Attributes|Returns|Example):\n", inspect.cleandoc(docstring))
    blocks = [parts[0].strip()]
    for title, body in zip(parts[1::2], map(textwrap.dedent, parts[2::2]), strict=True):
        if title == "Example":
            blocks.append(f"```pycon\n{body.strip()}\n```")
        elif title == "Returns":
            blocks.append(f"Returns {body[0].lower()}{body[1:].strip()}")
        else:
            blocks.append(re.sub(r"(?m)^(\w+):", r"- `\1`:", body.strip()))
    return "\n\n".join(blocks)


def entry(name, function, docstring):
    text = signature(name, function, ("self", "parent", "name")).replace("Ellipsis", "...")
    lines = textwrap.fill(text, 100, subsequent_indent="    ")
    return f"```\n{lines}\n```" + (f"\n\n{as_markdown(docstring)}" if docstring else "")


def own_docstring(function):
    """Dataclasses and libraries give a method a docstring that says nothing of ours."""
    is_ours = (getattr(function, "__module__", None) or "").startswith("jax_seqops")
    return function.__doc__ if is_ours else None


def section(name, value, shown):
    """A method that several classes share is shown with the first."""
    if not inspect.isclass(value):
        return [entry(name, value, value.__doc__)]
    blocks = [entry(name, value if issubclass(value, tuple) else value.__init__, value.__doc__)]
    if about_options := own_docstring(value.__init__):
        blocks.append(as_markdown(about_options))
    shared = {}
    for method in METHODS:
        if owner := next((base for base in value.__mro__ if method in vars(base)), None):
            first, function = shown.setdefault((owner, method), name), getattr(value, method)
            if first == name:
                blocks.append(entry(f"{name}.{method}", function, own_docstring(function)))
            else:
                shared[first] = None
    return blocks + [f"Its methods are those of `{first}`." for first in shared]


def text():
    blocks = [
        "# Reference",
        "`make reference` writes this page from the docstrings. The examples start from the\n"
        "[manual's imports](conventions.md), `import jax_seqops` and `from flax import nnx`.",
    ]
    shown = {}
    for module in MODULES:
        blocks += [f"## `{module.__name__}`", module.__doc__]
        for path, value in PUBLIC.items():
            if (parts := path.rpartition("."))[0] == module.__name__:
                blocks += [f"### `{parts[2]}`", *section(parts[2], value, shown)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
