"""The built-in syntaxes, and the names that vLLM gives their parsers."""

from dataclasses import replace

from raysponse.formats.spelling.syntax import (
    CallSyntax,
    Channels,
    Json,
    JsonObject,
    Literals,
    Markers,
    Name,
    ReasoningSyntax,
    Tagged,
)

HARMONY_CHANNELS = Channels(
    start="<|start|>",
    channel="<|channel|>",
    constrain="<|constrain|>",
    message="<|message|>",
    ends=("<|end|>", "<|call|>", "<|return|>"),
    role="assistant",
    reasoning="analysis",
    answer="final",
    recipient="to=functions.",
)

THINK = ReasoningSyntax("<think>", "</think>")
MISTRAL_THINK = ReasoningSyntax("[THINK]", "[/THINK]")
GEMMA4_THINK = ReasoningSyntax("<|channel>thought\n", "<channel|>")
HARMONY_THINK = ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|>", channels=HARMONY_CHANNELS)
GRANITE_THINK = ReasoningSyntax(
    "Here is my thought process:",
    "Here is my response:",
    variant=Markers("Here's my thought process:", "Here's my response:"),
)
GRANITE33_THINK = replace(THINK, answer=Markers("<response>", "</response>"))

HERMES_CALLS = CallSyntax(
    call=Markers("<tool_call>", "</tool_call>"), arguments=JsonObject(), layout="\n", separator="\n"
)

QWEN_XML_CALLS = CallSyntax(
    wrapper=Markers("<tool_call>", "</tool_call>"),
    call=Markers("<function=", "</function>"),
    name=Name(close=">"),
    arguments=Tagged(key=Markers("<parameter=", ">"), value=Markers("", "</parameter>"), padding="\n"),
    layout="\n",
    separator="\n",
)

DEEPSEEK_V31_CALLS = CallSyntax(
    section=Markers("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call=Markers("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    name=Name(close="<｜tool▁sep｜>"),
    arguments=Json(),
)
DEEPSEEK_V3_CALLS = replace(
    DEEPSEEK_V31_CALLS,
    name=Name(keyword="function", open="<｜tool▁sep｜>", close="\n"),
    arguments=Json(fenced=True),
    separator="\n",
)
DEEPSEEK_V32_CALLS = CallSyntax(
    section=Markers("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    call=Markers('<｜DSML｜invoke name="', "</｜DSML｜invoke>"),
    name=Name(close='">'),
    arguments=Tagged(
        key=Markers('<｜DSML｜parameter name="', '"'),
        value=Markers(' string="true">', "</｜DSML｜parameter>"),
        json_open=' string="false">',
    ),
    layout="\n",
    separator="\n",
)
DEEPSEEK_V4_CALLS = replace(DEEPSEEK_V32_CALLS, section=Markers("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"))

HARMONY_CALLS = CallSyntax(
    call=Markers("<|channel|>", "<|call|>"),
    name=Name(keyword="commentary to=functions.", close=" <|constrain|>json<|message|>"),
    arguments=Json(),
    separator="<|start|>assistant",
    channels=HARMONY_CHANNELS,
)

LLAMA3_CALLS = CallSyntax(
    wrapper=Markers("<|python_tag|>", ""),
    arguments=JsonObject(argument_keys=("parameters", "arguments")),
    separator="; ",
)
PYTHONIC_CALLS = CallSyntax(
    wrapper=Markers("<|python_start|>", "<|python_end|>"),
    listed=True,
    arguments=Literals(Markers("(", ")"), assign="=", comma=", ", constants=("True", "False", "None")),
    separator=", ",
)

_MISTRAL_LIST = CallSyntax(section=Markers("[TOOL_CALLS]", ""), listed=True, arguments=JsonObject(), separator=", ")
_MISTRAL_NAMED = CallSyntax(
    call=Markers("[TOOL_CALLS]", ""), name=Name(id_open="[CALL_ID]", close="[ARGS]"), arguments=Json()
)
MISTRAL_CALLS = replace(_MISTRAL_NAMED, also=_MISTRAL_LIST)
MISTRAL_OLD_CALLS = replace(_MISTRAL_LIST, also=_MISTRAL_NAMED)
MISTRAL_ID_CALLS = replace(MISTRAL_CALLS, name=replace(MISTRAL_CALLS.name, id="a1B2c3D4e"))

GEMMA4_CALLS = CallSyntax(
    call=Markers("<|tool_call>", "<tool_call|>"),
    name=Name(keyword="call:"),
    arguments=Literals(Markers("{", "}"), assign=":", quote='<|"|>'),
)

GLM47_CALLS = CallSyntax(
    call=Markers("<tool_call>", "</tool_call>"),
    arguments=Tagged(key=Markers("<arg_key>", "</arg_key>"), value=Markers("<arg_value>", "</arg_value>")),
)
GLM45_CALLS = replace(GLM47_CALLS, layout="\n", separator="\n")

KIMI_K2_CALLS = CallSyntax(
    section=Markers("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=Markers("<|tool_call_begin|>", "<|tool_call_end|>"),
    name=Name(namespace="functions.", id_open=":", id="0", close="<|tool_call_argument_begin|>"),
    arguments=Json(),
)

MINIMAX_M2_CALLS = CallSyntax(
    section=Markers("<minimax:tool_call>", "</minimax:tool_call>"),
    call=Markers('<invoke name="', "</invoke>"),
    name=Name(close='">'),
    arguments=Tagged(key=Markers('<parameter name="', '">'), value=Markers("", "</parameter>")),
    layout="\n",
    separator="\n",
)

GRANITE_CALLS = CallSyntax(section=Markers("<|tool_call|>", ""), listed=True, arguments=JsonObject(), separator=", ")

REASONING_PARSERS: dict[str, ReasoningSyntax] = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "deepseek_v4": THINK,
    "gemma4": GEMMA4_THINK,
    "glm45": THINK,
    "glm47": THINK,
    "granite": GRANITE_THINK,
    "granite33": GRANITE33_THINK,
    "kimi_k2": THINK,
    "minimax_m2": THINK,
    "mistral": MISTRAL_THINK,
    "openai_gptoss": HARMONY_THINK,
    "qwen3": THINK,
}

TOOL_PARSERS: dict[str, CallSyntax] = {
    "deepseek_v3": DEEPSEEK_V3_CALLS,
    "deepseek_v31": DEEPSEEK_V31_CALLS,
    "deepseek_v32": DEEPSEEK_V32_CALLS,
    "deepseek_v4": DEEPSEEK_V4_CALLS,
    "gemma4": GEMMA4_CALLS,
    "glm45": GLM45_CALLS,
    "glm47": GLM47_CALLS,
    "granite": GRANITE_CALLS,
    "granite4": HERMES_CALLS,
    "hermes": HERMES_CALLS,
    "kimi_k2": KIMI_K2_CALLS,
    "llama3_json": LLAMA3_CALLS,
    "llama4_json": LLAMA3_CALLS,
    "llama4_pythonic": PYTHONIC_CALLS,
    "minimax_m2": MINIMAX_M2_CALLS,
    "mistral": MISTRAL_CALLS,
    "openai": HARMONY_CALLS,
    "pythonic": PYTHONIC_CALLS,
    "qwen3_coder": QWEN_XML_CALLS,
    "qwen3_xml": QWEN_XML_CALLS,
}
