"""The tools that the API defines and the client runs. The model sees each as a function."""

import re
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from raysponse.core.wire import JsonDict, Name, Wire

TEXT = {"type": "string"}
TEXTS = {"type": "array", "items": TEXT, "minItems": 1}
INTEGER = {"type": "integer"}
MILLISECONDS = {"type": "integer", "minimum": 1}


def _object(required: JsonDict, **optional: JsonDict) -> JsonDict:
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


class BuiltinTool(Wire):
    """A subclass says what its function is, and translates between that function's arguments and a call's item."""

    name: ClassVar[str]  # The function's. Its call's item has the type NAME_call.
    id_prefix: ClassVar[str]
    grammar: ClassVar[str | None] = None  # In Lark, for the one parameter `input`.

    type: Name
    allowed_callers: list[Name] | None = None

    @property
    def description(self) -> str:
        raise NotImplementedError

    @property
    def parameters(self) -> JsonDict:
        raise NotImplementedError

    def item_fields(self, arguments: JsonDict) -> JsonDict | None:
        """For arguments that follow `parameters`. None if they make no call."""
        raise NotImplementedError

    @staticmethod
    def arguments_of(fields: JsonDict) -> JsonDict | None:
        """A past call as the model wrote it, so that the prompt's cache holds. None if it has another shape."""
        raise NotImplementedError


class Skill(Wire):
    name: Name
    description: str
    path: str


class LocalEnvironment(Wire):
    type: Literal["local"]
    skills: list[Skill] = []


class Shell(BuiltinTool):
    name = "shell"
    id_prefix = "sh"

    type: Literal["shell"]
    environment: LocalEnvironment | None = None

    @property
    def description(self) -> str:
        lines = ["Runs shell commands on the user's machine, one after another, and returns their output."]
        skills = self.environment.skills if self.environment else []
        if skills:
            lines.append("These skills are installed. To use one, first read the SKILL.md in its folder.")
            lines += [f"- {skill.name}, in {skill.path}: {skill.description}" for skill in skills]
        return "\n".join(lines)

    @property
    def parameters(self) -> JsonDict:
        commands = TEXTS | {"description": "Each is a whole command line, with its arguments."}
        return _object({"commands": commands}, timeout_ms=MILLISECONDS)

    def item_fields(self, arguments: JsonDict) -> JsonDict:
        action = {"timeout_ms": None, "max_output_length": None} | arguments
        return {"action": action, "environment": {"type": "local"}}

    @staticmethod
    def arguments_of(fields: JsonDict) -> JsonDict | None:
        return _stated(fields.get("action"), "commands", "timeout_ms")


class LocalShell(BuiltinTool):
    name = "local_shell"
    id_prefix = "lsh"

    type: Literal["local_shell"]

    @property
    def description(self) -> str:
        return "Runs one program on the user's machine, and returns its output."

    @property
    def parameters(self) -> JsonDict:
        command = TEXTS | {"description": 'The program and each of its arguments, as in ["ls", "-l"].'}
        return _object({"command": command}, working_directory=TEXT, timeout_ms=MILLISECONDS)

    def item_fields(self, arguments: JsonDict) -> JsonDict:
        return {"action": {"type": "exec", "env": {}} | arguments}

    @staticmethod
    def arguments_of(fields: JsonDict) -> JsonDict | None:
        return _stated(fields.get("action"), "command", "working_directory", "timeout_ms", "env", "user")


PATCH_GRAMMAR = r"""start: "*** Begin Patch\n" (add | update | delete) "*** End Patch"
add: "*** Add File: " PATH ("+" LINE)*
update: "*** Update File: " PATH (anchor* change (anchor+ change)*) "*** End of File\n"?
delete: "*** Delete File: " PATH
anchor: "@@\n" | "@@ " LINE
change: (" " LINE)* ("-" | "+") LINE ((" " | "-" | "+") LINE)*
PATH: /[^\n ][^\n]*\n/
LINE: /[^\n]*\n/
"""
PATCH_DESCRIPTION = """Creates, changes or deletes one file. Call it once for each file.
To create a file, put + before each of its lines:
*** Begin Patch
*** Add File: PATH
+LINE
*** End Patch
To change a file, give its old lines exactly as they are:
*** Begin Patch
*** Update File: PATH
@@
 UNCHANGED_LINE
-OLD_LINE
+NEW_LINE
*** End Patch
To delete a file:
*** Begin Patch
*** Delete File: PATH
*** End Patch"""
PATCH = re.compile(r"\*\*\* Begin Patch\n\*\*\* (Add|Update|Delete) File: (.+)\n((?s:.*))\*\*\* End Patch")
OPERATIONS = {"Add": "create_file", "Update": "update_file", "Delete": "delete_file"}
VERBS = {operation: verb for verb, operation in OPERATIONS.items()}


class ApplyPatch(BuiltinTool):
    """The model writes the envelope that coding models know. An item holds one file's operation, so a patch does."""

    name = "apply_patch"
    id_prefix = "apc"
    grammar = PATCH_GRAMMAR

    type: Literal["apply_patch"]

    @property
    def description(self) -> str:
        return PATCH_DESCRIPTION

    @property
    def parameters(self) -> JsonDict:
        return _object({"input": TEXT})

    def item_fields(self, arguments: JsonDict) -> JsonDict | None:
        patch = PATCH.fullmatch(arguments["input"].strip())
        if not patch or re.search(r"(?m)^\*\*\* (?!End of File$)", patch[3]):
            return None
        verb, path, diff = patch.groups()
        operation = {"type": OPERATIONS[verb], "path": path}
        return {"operation": operation if verb == "Delete" else operation | {"diff": diff}}

    @staticmethod
    def arguments_of(fields: JsonDict) -> JsonDict | None:
        match fields.get("operation"):
            case {"type": str(kind), "path": str(path), **rest} if kind in VERBS:
                diff = str(rest.get("diff") or "")
                lines = diff if not diff or diff.endswith("\n") else f"{diff}\n"
                return {"input": f"*** Begin Patch\n*** {VERBS[kind]} File: {path}\n{lines}*** End Patch"}
        return None


POINT = {"x": INTEGER, "y": INTEGER}
ACTIONS: dict[str, JsonDict] = {
    "screenshot": {},
    "click": {"button": {"enum": ["left", "right", "wheel", "back", "forward"]}, **POINT},
    "double_click": POINT,
    "move": POINT,
    "drag": {"path": {"type": "array", "items": _object(POINT), "minItems": 2}},
    "scroll": {**POINT, "scroll_x": INTEGER, "scroll_y": INTEGER},
    "type": {"text": TEXT},
    "keypress": {"keys": TEXTS},
    "wait": {},
}
ACTION = {"anyOf": [_object({"type": {"enum": [kind]}} | fields) for kind, fields in ACTIONS.items()]}


class Computer(BuiltinTool):
    """Its preview takes one action in a call, and states the screen."""

    name = "computer"
    id_prefix = "cu"

    type: Literal["computer", "computer_use", "computer_use_preview"]
    environment: Name | None = None
    display_width: PositiveInt | None = None
    display_height: PositiveInt | None = None

    @property
    def description(self) -> str:
        sentences = [
            "Uses the mouse and keyboard of the user's computer, and returns a screenshot. Take a screenshot first.",
            "x and y are pixels of the screenshot, from its top left corner.",
        ]
        if self.display_width and self.display_height:
            sentences.append(f"The screen is {self.display_width} pixels wide and {self.display_height} high.")
        if self.environment:
            sentences.append(f"The environment is: {self.environment}.")
        return " ".join(sentences)

    @property
    def parameters(self) -> JsonDict:
        if self.type == "computer_use_preview":
            return _object({"action": ACTION})
        return _object({"actions": {"type": "array", "items": ACTION, "minItems": 1}})

    def item_fields(self, arguments: JsonDict) -> JsonDict:
        return arguments | {"pending_safety_checks": []}

    @staticmethod
    def arguments_of(fields: JsonDict) -> JsonDict | None:
        match fields:
            case {"actions": [*actions]} if actions:
                return {"actions": list(map(_action, actions))}
            case {"action": action}:
                return {"action": _action(action)}
        return None


def _action(action: Any) -> Any:
    fields = ACTIONS.get(str(action.get("type"))) if isinstance(action, dict) else None
    return action if fields is None else _stated(action, "type", *fields, "keys")


def _stated(value: Any, *names: str) -> JsonDict | None:
    """These fields of an object, in this order, less those that say nothing."""
    if not isinstance(value, dict):
        return None
    return {name: value[name] for name in names if value.get(name) not in (None, {})}


BUILTIN_TOOLS: dict[str, type[BuiltinTool]] = {
    "shell": Shell,
    "local_shell": LocalShell,
    "apply_patch": ApplyPatch,
    **dict.fromkeys(("computer", "computer_use", "computer_use_preview"), Computer),
}


def is_beyond_client(tool: JsonDict) -> bool:
    """Whether a built-in tool is to run in the provider's container, or only from a program that the provider runs."""
    environment = tool.get("environment")
    in_container = isinstance(environment, dict) and str(environment.get("type")).startswith("container")
    callers = tool.get("allowed_callers")
    return in_container or (isinstance(callers, list) and "direct" not in callers)
