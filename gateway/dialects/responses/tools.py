"""Tools of the Responses API as chat functions, which have neither namespaces nor free-form input."""

from typing import Any, Literal

import msgspec

from gateway.dialects.dialect import read_as
from gateway.http.refusal import Refusal
from storage.vocabulary import Note

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Grammar(msgspec.Struct):
    syntax: str = ""
    definition: str | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _Grammar | None = None
    tools: list[dict[str, Any]] = []


class _Choice(msgspec.Struct):
    type: str
    name: str = ""
    namespace: str | None = None


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Choice]


class _CustomArguments(msgspec.Struct, forbid_unknown_fields=True):
    input: str


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return msgspec.json.encode(_CustomArguments(text)).decode()


def custom_input(arguments: str) -> str:
    """Malformed arguments go on as they are, for the tool to complain about."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (ValueError, RecursionError):
        return arguments


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]], notes: list[str]) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        # For each custom or namespaced tool, the fields that turn a chat call back into a call of that tool.
        self.aliases: dict[str, dict[str, str]] = {}
        self._notes = notes
        for at, tool in enumerate(tools):
            self._add(read_as(tool, _Tool, f"tools[{at}]"), None, f"tools[{at}]")

    def choice(self, choice: str | dict[str, Any]) -> str | dict[str, Any]:
        if isinstance(choice, str):
            if choice == "required" and not self.functions:
                raise Refusal(
                    400, "not_supported", "tool_choice: there is no function or custom tool to call"
                )
            return choice
        chosen = read_as(choice, _Choice, "tool_choice")
        if chosen.type == "allowed_tools":
            return self._allow(read_as(choice, _AllowedTools, "tool_choice"))
        if chosen.type not in ("function", "custom"):
            raise Refusal(400, "not_supported", f"tool_choice: the type {chosen.type!r} is not supported")
        return {"type": "function", "function": {"name": self._name_of(chosen)}}

    def _name_of(self, chosen: _Choice) -> str:
        name = function_name(chosen.namespace, chosen.name)
        if name not in self.functions:
            raise Refusal(400, "bad_request", f"tool_choice: {name!r} is not among the tools")
        return name

    def _allow(self, allowed: _AllowedTools) -> str | dict[str, Any]:
        """Chat can allow no tool, one or all. For any other subset, the rest are taken out of the prompt."""
        names = {self._name_of(tool) for tool in allowed.tools if tool.type in ("function", "custom")}
        namespaces = {tool.name for tool in allowed.tools if tool.type == "namespace"}
        names.update(name for name, alias in self.aliases.items() if alias.get("namespace") in namespaces)
        if not names and allowed.mode == "auto":
            return "none"
        if len(names) == 1 and allowed.mode == "required":
            return {"type": "function", "function": {"name": names.pop()}}
        if len(names) < len(self.functions):
            self._notes.append(Note.LEFT_OUT.because("tools that allowed_tools does not list"))
            self.functions = {name: tool for name, tool in self.functions.items() if name in names}
        return self.choice(allowed.mode)

    def _add(self, tool: _Tool, namespace: _Tool | None, field: str) -> None:
        if tool.type not in ("function", "custom", "namespace"):
            self._notes.append(Note.LEFT_OUT.because(f"tool of type {tool.type}"))
        elif not tool.name:
            raise Refusal(400, "bad_request", f"{field}.name: a name is required")
        elif tool.type != "namespace":
            self._add_function(tool, namespace, field)
        elif namespace:
            raise Refusal(400, "bad_request", f"{field}: namespaces cannot be nested")
        else:
            self._notes.append(Note.EDITED.because("namespaced tools are named NAMESPACE__NAME"))
            for at, member in enumerate(tool.tools):
                self._add(read_as(member, _Tool, f"{field}.tools[{at}]"), tool, f"{field}.tools[{at}]")

    def _add_function(self, tool: _Tool, namespace: _Tool | None, field: str) -> None:
        name = function_name(namespace.name if namespace else None, tool.name)
        if name in self.functions:
            raise Refusal(400, "bad_request", f"{field}.name: two tools would be named {name!r}")
        # A namespace's description is said once, by its first tool.
        is_first = namespace and namespace.tools[0].get("name") == tool.name
        paragraphs = [namespace.description if namespace and is_first else None, tool.description]
        parameters, alias = tool.parameters, {}
        if namespace:
            alias = {"name": tool.name, "namespace": namespace.name}
        if tool.type == "custom":
            self._notes.append(Note.EDITED.because("custom tools are functions of one string"))
            parameters, alias = _CUSTOM_PARAMETERS, alias | {"type": "custom_tool_call"}
            if tool.format and tool.format.definition:
                self._notes.append(Note.EDITED.because("a custom tool's grammar is described, not enforced"))
                paragraphs.append(
                    f"`input` follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
                )
        if tool.defer_loading:
            self._notes.append(Note.EDITED.because("deferred tools are loaded at once"))
        function = {
            "name": name,
            "description": "\n\n".join(filter(None, paragraphs)) or None,
            "parameters": parameters,
            "strict": tool.strict or None,
        }
        stated = {key: value for key, value in function.items() if value is not None}
        self.functions[name] = {"type": "function", "function": stated}
        if alias:
            self.aliases[name] = alias
