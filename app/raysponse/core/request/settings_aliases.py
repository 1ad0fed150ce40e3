"""Spellings of settings that are more than another name. One that loses stays in the body, and so counts as ignored."""

from typing import Any

from pydantic import ValidationError

from raysponse.core.errors import ApiError
from raysponse.core.job import ORDER
from raysponse.core.request.settings_values import Dry, Xtc
from raysponse.core.wire import JsonDict, Wire, first_problem, load_json, without_nulls

UNSUPPORTED = ("adaptive", "backend_sampling")
LETTERS = dict(zip("edskypmxt", ORDER, strict=True))
REASONING_SWITCHES = {"include_reasoning": "hidden", "separate_reasoning": "none"}  # vLLM's and SGLang's.
FROM_TRANSFORMERS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "typical_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repetition_penalty": "repeat_penalty",
    "max_new_tokens": "max_output_tokens",
    "stop_strings": "stop",
}


def normalize(data: JsonDict, shape: type[Wire]) -> JsonDict:
    for name in UNSUPPORTED:
        if data.pop(name, False) is not False:
            raise ApiError(f"{name}: It is unsupported by this server.", name, "unsupported_parameter")
    if data.get("grammar") and "json_schema" in data:
        raise _invalid("grammar", "Give a grammar or a json_schema, and not both")
    _nest(data, "dry", Dry)
    _nest(data, "xtc", Xtc)
    _map_thinking_object(data, shape)
    _map_reasoning_switches(data)
    _nest_thinking_switch(data)
    _spell_out_letters(data, shape)
    _map_generation_config(data, shape)
    return data


def names_of(shape: type[Wire], name: str) -> list[str]:
    """A field's names, the strongest first."""
    return getattr(shape.model_fields[name].validation_alias, "choices", [name])


def _nest(data: JsonDict, group: str, shape: type[Wire]) -> None:
    for key in shape.model_fields:
        flat = f"{group}_{key}"
        nested = data.get(group, {})
        if flat in data and isinstance(nested, dict) and nested.get(key) is None:
            data[group] = nested | _checked(shape, key, data.pop(flat), flat)


def _map_thinking_object(data: JsonDict, shape: type[Wire], name: str = "thinking") -> None:
    """`{"type": "enabled", "budget_tokens": N}`, as several hosted APIs spell it."""
    thinking = data.get(name)
    if not isinstance(thinking, dict) or thinking.get("type") not in ("enabled", "disabled"):
        return
    if "enable_thinking" in data:
        return
    del data[name]
    data["enable_thinking"] = thinking["type"] == "enabled"
    for key, value in without_nulls(thinking).items():
        if key == "budget_tokens" and data.keys().isdisjoint(names_of(shape, "reasoning_budget_tokens")):
            data |= _checked(shape, "reasoning_budget_tokens", value, f"{name}.{key}")
        elif key != "type":
            data[f"{name}.{key}"] = value


def _map_reasoning_switches(data: JsonDict) -> None:
    for name, format_when_off in REASONING_SWITCHES.items():
        if name not in data or "reasoning_format" in data:
            continue
        is_on = data.pop(name)
        if not isinstance(is_on, bool):
            raise _invalid(name, "Input should be a valid boolean")
        if not is_on:
            data["reasoning_format"] = format_when_off


def _nest_thinking_switch(data: JsonDict, name: str = "enable_thinking") -> None:
    variables = data.get("chat_template_kwargs", {})
    if name in data and isinstance(variables, dict) and variables.get(name) is None:
        if not isinstance(data[name], bool):
            raise _invalid(name, "Input should be a valid boolean")
        data["chat_template_kwargs"] = variables | {name: data.pop(name)}


def _spell_out_letters(data: JsonDict, shape: type[Wire], name: str = "sampler_sequence") -> None:
    if name not in data or "samplers" in data:
        return
    letters = data.pop(name)
    if not isinstance(letters, str) or not LETTERS.keys() >= set(letters):
        raise _invalid(name, f"Input should be a string of the letters {''.join(LETTERS)}")
    data |= _checked(shape, "samplers", [LETTERS[letter] for letter in letters], name)


def _map_generation_config(data: JsonDict, shape: type[Wire], name: str = "generation_config") -> None:
    config = data.pop(name, {})
    try:
        config = load_json(config.encode()) if isinstance(config, str) else config
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise _invalid(name, "Input should be an object, or a string that holds one as JSON")
    config = without_nulls(config)
    samples = config.pop("do_sample", True)
    if not isinstance(samples, bool):
        raise _invalid(f"{name}.do_sample", "Input should be a valid boolean")
    entries = [(key, FROM_TRANSFORMERS.get(key), value) for key, value in config.items()]
    if not samples:
        entries.insert(0, ("do_sample", "temperature", 0))
    for key, field, value in entries:
        if field and data.keys().isdisjoint(names_of(shape, field)):
            data |= _checked(shape, field, value, f"{name}.{key}")
        else:
            data[f"{name}.{key}"] = value


def _checked(shape: type[Wire], field: str, value: Any, spelling: str) -> JsonDict:
    """A value is checked before it moves, so that an error names the place where it was written."""
    data = {field: value}
    try:
        shape.model_validate(data)
    except ValidationError as error:
        path, message = first_problem(error, data)
        raise _invalid(spelling + path.removeprefix(field), message) from None
    return data


def _invalid(path: str, message: str) -> ApiError:
    return ApiError(f"{path}: {message}.", path, "invalid_value")
