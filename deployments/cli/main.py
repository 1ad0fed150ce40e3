"""The `raysponse` command. Ray is imported only by the commands that need it."""

import codecs
import os
import sys
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from pydantic_core import from_json, to_json
from rich.console import Console

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.wire import JsonDict, read
from raysponse.formats.registry import REGISTRY

from ..config.environment import API_KEY_VARIABLE, STORE_VARIABLE, split_list
from . import agents, serve_file, tenants
from .parse import Recording
from .ray_environment import local_ray_environment

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)


@app.callback(epilog="Example: raysponse serve ibm-granite/granite-4.0-350m")
def main() -> None:
    """The OpenAI Responses API for open-weight models, on Ray Serve."""


@app.command(epilog="Example: raysponse serve ibm-granite/granite-4.0-350m --port 8000")
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(help="Each a Hugging Face model name, REPO:QUANT, a folder or a GGUF.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A Serve config, instead of a model.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The API's port.", show_default="8000")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="How many replicas the first model gets.")] = None,
    quantize: Annotated[Literal["int8", "int4"] | None, typer.Option(help="Round the first model's weights.")] = None,
    store: Annotated[
        str | None, typer.Option(help="sqlite:///PATH or postgresql://…", show_default="SQLite in the data folder")
    ] = None,
    api_key: Annotated[list[str] | None, typer.Option(help="Require this key: KEY, or TENANT=KEY. Repeatable.")] = None,
    allow_no_api_key: Annotated[
        bool, typer.Option("--allow-no-api-key", help="Listen beyond this machine with no key, open to anyone.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin call the API. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name by which a server without keys may be called. Repeatable.")
    ] = None,
) -> None:
    """Serve models, or a config, on this machine until Ctrl-C."""
    try:
        if store or api_key:
            _restart_with_secrets_hidden(store, api_key or [])
        if config and (replicas or quantize):
            raise StartupError("--replicas and --quantize go with a model; in a config, set them for each model.")
        document = _document(models or [], config, replicas or 1, quantize)
        serve_file.localize(document, host, port)
        serve_file.override(
            document, allow_no_api_key=allow_no_api_key, allowed_origins=allow_origin, allowed_hosts=allow_host
        )
        os.environ.update(local_ray_environment())
        from .launcher import launch

        launch(document, console)
    except StartupError as error:
        _fail(error)


@app.command("launch", epilog="Example: raysponse launch claude -- --continue")
def launch_agent(
    agent: Annotated[agents.AgentName, typer.Argument(help="Claude Code or Codex, which must be installed.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The agent's own, after --.")] = None,
    url: Annotated[str, typer.Option(envvar="RAYSPONSE_BASE_URL", help="The server.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option(envvar="RAYSPONSE_MODEL", help="A served model.", show_default="the first")
    ] = None,
    only_prints: Annotated[bool, typer.Option("--print", help="Show the command, and don't run it.")] = False,
) -> None:
    """Start a coding agent against a running server. RAYSPONSE_KEY holds the key, if the server needs one."""
    try:
        target = agents.find_target(url, model)
        if target.context_tokens < agents.ROOMY_TOKENS:
            console.print(
                f"Warning: {target.model} has {target.context_tokens} tokens of context, little for an agent."
            )
        command = agents.agent_for(agent, target, arguments or [])
        if not only_prints:
            command.start()
    except StartupError as error:
        _fail(error)
    typer.echo(command.as_shell())


@app.command(epilog="Example: raysponse doctor HuggingFaceTB/SmolLM3-3B")
def doctor(
    model: Annotated[str | None, typer.Argument(help="A model, as `serve` takes it, or a config.")] = None,
    config: Annotated[Path | None, typer.Option(help="A Serve config, instead of a model.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=1, metavar="GIB", help="Judge it for GPUs of this size, and not this machine.")
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Check and time this machine's GPU, on random weights.")] = False,
) -> None:
    """Say how a model or a config would be served, and whether it fits. It needs no server and no weights."""
    console = Console(markup=False, highlight=False, emoji=False)
    is_sound = True
    try:
        if model or config or not gpu:
            document = _document([model] if model else [], config)
            from .doctor import examine

            is_sound = examine(document, console, gpu_memory)
        if gpu:
            from .doctor_gpu import examine_gpu

            is_sound &= examine_gpu(console)
    except StartupError as error:
        _fail(error)
    raise typer.Exit(0 if is_sound else 1)


@app.command(
    epilog="""Example: echo '{"reasoning_parser": "qwen3", "output": "<think>Hm.</think>Yes."}' | raysponse parse"""
)
def parse(
    chunk: Annotated[int | None, typer.Option(min=1, help="Feed the output this many characters at a time.")] = None,
    plugin: Annotated[list[str] | None, typer.Option(help="A Python file that registers parsers.")] = None,
) -> None:
    """Turn raw model output into Responses items, with no model and no Ray.

    Reads JSON lines with the keys reasoning_parser, tool_parser, prompt_end, tools, output and finish.
    Prints a list of items for each, or null for a line that it can't use.
    """
    try:
        REGISTRY.load(plugin or ())
    except StartupError as error:
        _fail(error)
    has_failed = False
    for number, line in enumerate(sys.stdin.buffer, 1):
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            continue
        try:
            recording = read(Recording, from_json(line))
            if recording.model_extra:
                console.print(f"Line {number}: ignored {', '.join(recording.model_extra)}.")
            items = recording.items(chunk)
        except (ValueError, ApiError, StartupError) as error:
            console.print(f"Line {number}: {'Not valid JSON: ' if isinstance(error, ValueError) else ''}{error}")
            items = None
            has_failed = True
        typer.echo(to_json(items, ensure_ascii=True))
    raise typer.Exit(has_failed)


app.add_typer(tenants.keys_app, name="keys")
app.add_typer(tenants.tenants_app, name="tenants")
app.command("usage")(tenants.show_usage)


def _document(models: list[str], config: Path | None, replicas: int = 1, quantize: str | None = None) -> JsonDict:
    files = [Path(model) for model in models if model.endswith((".yaml", ".yml"))]
    if bool(models) == bool(config) or (files and len(models) > 1):
        raise StartupError("Name either a model, or a config with --config FILE.")
    if config or files:
        return serve_file.load(config or files[0])
    return serve_file.for_models(models, replicas, quantize)


def _restart_with_secrets_hidden(store: str | None, api_keys: list[str]) -> NoReturn:
    """Run this command again with its secrets in the environment, since the Ray dashboard shows command lines."""
    if any(split_list(key) != [key] for key in api_keys):
        raise StartupError("An --api-key can't be empty, or hold a comma or a space.")
    hidden = {API_KEY_VARIABLE: ",".join([*api_keys, *split_list(os.environ.get(API_KEY_VARIABLE, ""))])}
    if store:
        hidden[STORE_VARIABLE] = store
    kept = []
    arguments = iter(sys.orig_argv)
    for argument in arguments:
        if argument in ("--store", "--api-key"):
            next(arguments)
        elif not argument.startswith(("--store=", "--api-key=")):
            kept.append(argument)
    os.execve(sys.executable, kept, os.environ | hidden)


def _fail(error: StartupError) -> NoReturn:
    console.print(f"Error: {error}")
    raise typer.Exit(1)
