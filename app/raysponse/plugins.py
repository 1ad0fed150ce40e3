"""The public Python surface: all that is needed to teach Raysponse a new output format."""

from raysponse.core.deltas import Append, Close, Delta, Open
from raysponse.formats.registry import parser_named, register
from raysponse.formats.spelling.family import Family, ThinkingSwitch
from raysponse.formats.spelling.markers import Markers
from raysponse.formats.spelling.notations import Json, JsonObject, Tagged
from raysponse.formats.spelling.syntax import CallSyntax, Name, ReasoningSyntax

__all__ = [
    "Append",
    "CallSyntax",
    "Close",
    "Delta",
    "Family",
    "Json",
    "JsonObject",
    "Markers",
    "Name",
    "Open",
    "ReasoningSyntax",
    "Tagged",
    "ThinkingSwitch",
    "parser_named",
    "register",
]
