"""The OpenAI Agents SDK's ApplyPatchTool and ShellTool, in a temporary folder. Only `ls` and `cat` of its files run."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from agents import (
    Agent,
    ApplyPatchTool,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    ShellCommandRequest,
    ShellTool,
    apply_diff,
    set_tracing_disabled,
)
from agents.editor import ApplyPatchOperation
from openai import AsyncOpenAI

URL = os.environ.get("RAYSPONSE_BASE_URL", "http://127.0.0.1:8000/v1")
MODEL = os.environ.get("RAYSPONSE_MODEL", "HuggingFaceTB/SmolLM3-3B")


class Workspace:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def file(self, path: str) -> Path:
        return self.folder / Path(path).name

    def create_file(self, operation: ApplyPatchOperation) -> str:
        self.file(operation.path).write_text(apply_diff("", operation.diff or "", mode="create"))
        return f"Created {operation.path}"

    def update_file(self, operation: ApplyPatchOperation) -> str:
        file = self.file(operation.path)
        file.write_text(apply_diff(file.read_text(), operation.diff or ""))
        return f"Updated {operation.path}"

    def delete_file(self, operation: ApplyPatchOperation) -> str:
        self.file(operation.path).unlink()
        return f"Deleted {operation.path}"

    def run(self, request: ShellCommandRequest) -> str:
        outputs = []
        for command in request.data.action.commands:
            print("command:", command)
            program, *arguments = shlex.split(command)
            if program not in ("ls", "cat") or any("/" in argument or ".." in argument for argument in arguments):
                return "Only ls and cat are allowed, in this folder."
            done = subprocess.run([program, *arguments], cwd=self.folder, input="", capture_output=True, text=True)
            outputs.append(done.stdout + done.stderr)
        return "\n".join(outputs)


set_tracing_disabled(True)  # Traces would go to OpenAI.
client = AsyncOpenAI(base_url=URL, api_key=os.environ.get("RAYSPONSE_KEY", "unused"))
agent = Agent(
    name="Coder",
    model=OpenAIResponsesModel(MODEL, client),
    model_settings=ModelSettings(temperature=0, max_tokens=300, reasoning={"effort": "none"}),
)

with tempfile.TemporaryDirectory() as folder:
    workspace = Workspace(folder)
    workspace.file("code.txt").write_text("The gate's code is 4817.\n")

    reader = agent.clone(tools=[ShellTool(executor=workspace.run)])
    print("answer:", Runner.run_sync(reader, "Run `cat code.txt` and tell me the gate's code.").final_output)

    writer = agent.clone(tools=[ApplyPatchTool(editor=workspace)])
    Runner.run_sync(writer, "Use apply_patch to add the file hello.txt, with the one line: Hello, world")
    print("file:", workspace.file("hello.txt").read_text())
