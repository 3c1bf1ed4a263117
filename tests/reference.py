"""The command and API references, made from the code. `make reference` writes them."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

import msgspec
import typer

import kernel
from cli.main import app

MODULES = [
    "kernel",
    "projections",
    "kernel.adapters.openai_agents",
    "kernel.adapters.langgraph",
    "kernel.adapters.pydantic_ai",
]


def commands(group=None, prefix=""):
    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        found[prefix + name] = command
        if hasattr(command, "commands"):
            found |= commands(command, f"{prefix}{name} ")
    return found


def flags(command):
    names = (name for option in command.params for name in (*option.opts, *option.secondary_opts))
    return {name for name in names if name.startswith("-")}


def public():
    """Each public name, with what it names."""
    modules = map(import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def members(kind):
    """The public methods and properties of a class, less those that a framework calls."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("kernel", "projections"))]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    return {
        name: member
        for base in reversed(ours)
        for name, member in vars(base).items()
        if not (name.startswith("_") or name in theirs)
        and (inspect.isfunction(member) or type(member) is property)
    }


def fields(kind):
    if issubclass(kind, msgspec.Struct):
        return [name for name in kind.__struct_fields__ if not name.startswith("_")]
    return [name for name in vars(kind).get("__annotations__", ()) if not name.startswith("_")]


def constructed(name, kind):
    """Whether users make it themselves, rather than get it from us."""
    made = (
        kind.__module__ == "kernel.events" or kind.__name__ == "Projection" or ".adapters." in name
    )
    return made and kind not in (kernel.Event, kernel.PendingCall)


def parameters(function):
    """With the keywords that `**filters` stands for, such as `since`."""
    found = []
    for p in inspect.signature(function).parameters.values():
        if get_origin(p.annotation) is Unpack:
            names = get_args(p.annotation)[0].__annotations__
            found += [inspect.Parameter(name, p.KEYWORD_ONLY, default=None) for name in names]
        elif p.name != "self":
            found.append(p)
    return found


def signature(name, function):
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters(function)])
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(bare))


def described(what, name):
    text = what.__doc__
    assert text, f"{name} has no docstring"
    return inspect.cleandoc(text)


def class_entry(name, kind):
    lines = [f"### `{name}`", ""]
    if constructed(name, kind):
        lines += [f"`{signature(kind.__name__, kind)}`", ""]
    lines += [described(kind, name), ""]
    if fields(kind) and not constructed(name, kind):
        lines += [f"Fields: {', '.join(f'`{field}`' for field in fields(kind))}.", ""]
    for member_name, member in members(kind).items():
        # An adapter's undocumented methods are its framework's protocol.
        if member.__doc__ or ".adapters." not in name:
            shown = member_name if type(member) is property else signature(member_name, member)
            wait = "await " * inspect.iscoroutinefunction(member)
            text = " ".join(described(member, f"{name}.{member_name}").split())
            lines += [f"- `{wait}{shown}`  ", f"  {text}"]
    return [*lines, ""] if lines[-1] else lines


def api_page():
    sections = {title: [] for title in ("kernel", "Events", "Errors", "projections", "Adapters")}
    sections["Errors"] += ["| Error | Kind of | Meaning | Fields |", "|---|---|---|---|"]
    in_order = sorted(public().items(), key=lambda item: (inspect.isclass(item[1]), item[0]))
    for name, what in in_order:
        section = sections["Adapters" if ".adapters." in name else name.split(".")[0]]
        if inspect.isclass(what) and issubclass(what, Exception):
            held = ", ".join(f"`{field}`" for field in fields(what))
            row = [f"`{name}`", f"`{what.__base__.__name__}`", described(what, name), held]
            sections["Errors"].append(f"| {' | '.join(row)} |")
        elif inspect.isclass(what):
            section = sections["Events"] if issubclass(what, kernel.Event) else section
            section += class_entry(name, what)
        elif callable(what):
            section += [f"### `{name}`", "", f"`{signature(name.split('.')[-1], what)}`", ""]
            section += [described(what, name), ""]
        else:
            section += [f"### `{name}`", "", f"```text\n{what.strip()}\n```", ""]
    sections["Errors"].append("")
    lines = [
        "# API reference",
        "",
        "These names are public, and keep working in every later release. All else is internal.",
        "This page is made from the docstrings by `make reference`.",
        "",
    ]
    for title, entries in sections.items():
        lines += [f"## {title}", "", *entries]
    return "\n".join(lines)


def commands_page():
    lines = [
        "# Command reference",
        "",
        "Every command takes `--log PATH|URL` after its name (by default `$KERNEL_LOG`, then",
        "`agent_data/log.db`) and `--json`. Data goes to stdout; warnings and progress to stderr.",
        "Exit status 0 is success, 1 a failure or a problem found, and 2 wrong usage. Reading",
        "never creates a log. This page is made from the help texts by `make reference`.",
        "",
    ]
    for name, command in commands().items():
        assert command.help, f"kernel {name} has no help"
        lines += [f"## kernel {name}", "", inspect.cleandoc(command.help), ""]
        rows = [option_row(o) for o in command.params if o.opts[0] not in ("--log", "--json")]
        lines += ["| Argument | Meaning |", "|---|---|", *rows, ""] if rows else []
    return "\n".join(lines)


def option_row(option):
    assert option.help, f"{option.name} has no help"
    if option.opts[0].startswith("-"):
        value = "" if option.is_flag else f" {option.metavar or option.name.upper()}"
        shown = ", ".join([*option.opts, *option.secondary_opts]) + value
    else:
        shown = option.name.upper() + "..." * (option.nargs == -1)
        shown = shown if option.required else f"[{shown}]"
    default = getattr(option.default, "value", option.default)
    note = "" if default is None or type(default) is bool else f" Default: `{default}`."
    return (
        "| " + " | ".join(c.replace("|", "\\|") for c in (f"`{shown}`", option.help + note)) + " |"
    )


PAGES = {"api.md": api_page, "commands.md": commands_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (Path(__file__).parents[1] / "docs" / page).write_text(make(), "utf-8")
