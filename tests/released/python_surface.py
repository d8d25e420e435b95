"""Prints, as JSON, the client, the command lines and the settings of the `gateway` package on the path.

It runs as a script in a process of its own, so that it can describe the released code as well as today's.
"""

import argparse
import dis
import inspect
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict
from unittest import mock

import msgspec
import numpy as np

import gateway.client
from gateway.commands.serve import load_settings

PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__bool__")


def client():
    found = {"gateway.client": [f"exports {name}" for name in gateway.client.__all__]}
    for name in gateway.client.__all__:
        found |= described(name, getattr(gateway.client, name))
    return found | converted()


def described(name, value):
    if inspect.ismodule(value):
        members = {f"{name}.{member}": getattr(value, member) for member in value.__all__}
        return {member: arguments_of(function) for member, function in members.items()}
    if is_typeddict(value):
        return {f"{name}.{key}": choices_of(kind) for key, kind in get_type_hints(value).items()}
    if inspect.isclass(value):
        return described_class(name, value)
    return {name: arguments_of(value)} if inspect.isfunction(value) else {name: []}


def described_class(name, kind):
    builtin_bases = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    facts = [f"derives from {base.__name__}" for base in builtin_bases if base is not object]
    found = {name: facts}
    for member, value in inspect.getmembers(kind):
        if inspect.isfunction(value) and (member in PROTOCOLS or not member.startswith("_")):
            found[f"{name}.{member}"] = arguments_of(value)
        elif not member.startswith("_") and not any(hasattr(base, member) for base in builtin_bases):
            facts.append(f"has {member}")
    if issubclass(kind, msgspec.Struct | tuple):
        found[f"{name}.__init__"] = arguments_of(kind)
    elif inspect.isfunction(kind.__init__):
        stored = [step.argval for step in dis.get_instructions(kind.__init__) if step.opname == "STORE_ATTR"]
        facts += [f"has {member}" for member in stored if not member.startswith("_")]
    if name in ("Session", "AsyncSession"):  # only a client constructs these
        del found[f"{name}.__init__"]
    return found


def arguments_of(function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(inspect.unwrap(function))
    facts = ["is async" if is_async else "is blocking"]
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append(f"takes any {parameter.kind.description} arguments")
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.append(f"takes {name} at position {place}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.append(f"takes {name} by keyword")
        is_required = parameter.default is parameter.empty
        facts.append(f"requires {name}" if is_required else f"{name} defaults to {parameter.default!r}")
        facts += [f"{name} {choice}" for choice in choices_of(parameter.annotation)]
    return facts


def choices_of(kind):
    """The strings of a Literal, however deep it lies in a union."""
    if isinstance(kind, str):
        return [f"may be {kind}"]
    return [choice for part in get_args(kind) for choice in choices_of(part)]


def converted():
    """What each converter makes of one small sample, which is built as a released program would build it."""
    sample = gateway.client.Sample(
        sample_id="s",
        session_id="a",
        group=None,
        label="main",
        trace_ids=["t"],
        reward=1.0,
        turn_rewards=[None],
        may_lack_turns=False,
        token_ids=np.array([5, 6, 7], np.int32),
        loss_mask=np.array([0, 1, 1], np.uint8),
        logprobs=np.array([0.0, -0.5, -0.25]),
        weight_versions=np.array([-1, 0, 0]),
        loss_weights=np.array([0.0, 1.0, 1.0]),
        turn_spans=[(1, 3, 0)],
        position_ids=np.arange(3, dtype=np.int32),
        segments=None,
    )
    converters = gateway.client.converters
    results = {
        "to_verl": converters.to_verl(sample),
        "to_slime": converters.to_slime(sample),
        "to_trl": converters.to_trl([sample]),
        "to_tinker": converters.to_tinker(sample, 2.0),
    }
    return {
        f"result of converters.{name}": [f"{key} is {value}" for key, value in result.items()]
        for name, result in results.items()
    }


class ParserFound(Exception):
    """Stops a program at the moment when it would parse its arguments."""


def parser_of(module, *arguments):
    def stop(parser, *_):
        raise ParserFound(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "argv", [module, *arguments]),
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except ParserFound as found:
            return found.args[0]
    raise AssertionError(f"{module} parsed no arguments")


def subcommands_of(parser):
    groups = [action.choices for action in parser._actions if action.nargs == argparse.PARSER]
    return {name: subparser for group in groups for name, subparser in group.items()}


def flags_of(command, parser):
    found, positionals = {command: []}, 0
    for action in parser._actions:
        positionals += not action.option_strings
        for name in action.option_strings or [f"argument {positionals}"]:
            facts = [f"nargs is {action.nargs}", f"defaults to {action.default!r}"]
            if isinstance(action, argparse._AppendAction):
                facts.append("may be repeated")
            found[f"{command} {name}"] = facts + [f"may be {choice}" for choice in action.choices or ()]
            if action.required:
                found[command].append(f"requires {name}")
    return found


def commands():
    found = flags_of("pane", parser_of("gateway"))
    for name in subcommands_of(parser_of("gateway")):
        parser = subcommands_of(parser_of("gateway", name))[name]  # only the named command gets its flags
        found |= flags_of(f"pane {name}", parser)
        for action, subparser in subcommands_of(parser).items():
            found |= flags_of(f"pane {name} {action}", subparser)
    return found


def settings():
    flags = parser_of("gateway", "serve").parse_args(["serve"])
    defaults = load_settings(flags, {})

    def reaches(name, environ, source):
        """Whether a setting takes a stray value from this source, or refuses it and names the source."""
        try:
            return getattr(load_settings(flags, environ), name) != getattr(defaults, name)
        except Exception as error:
            return f"bad value for {source}" in str(error) or f"{source} needs" in str(error)

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "pane.toml")
        for field in msgspec.structs.fields(defaults):
            name = field.name
            facts = found[name] = [f"defaults to {getattr(defaults, name)!r}", *choices_of(field.type)]
            for key in {name, name.replace("_", "-"), name.replace("workers", "worker")}:
                variable = f"PANE_{key.upper()}"
                if reaches(name, {variable: "?"}, variable):
                    facts.append(f"is read from {variable}")
                config.write_text(f"{key} = {{}}")
                if reaches(name, {"PANE_CONFIG": str(config)}, name):
                    facts.append(f"is read from the config key {key}")
    return found


if __name__ == "__main__":
    simulator = flags_of("python -m gateway.simulator", parser_of("gateway.simulator"))
    print(
        json.dumps(
            {"client": client(), "commands": commands(), "simulator": simulator, "settings": settings()}
        )
    )
