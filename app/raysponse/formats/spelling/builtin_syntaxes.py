"""The built-in syntaxes, and the names that vLLM gives their parsers."""

from dataclasses import replace

from raysponse.formats.spelling.markers import Markers
from raysponse.formats.spelling.notations import Elements, Json, JsonObject, Literals, Tagged
from raysponse.formats.spelling.syntax import CallSyntax, Channels, Name, ReasoningSyntax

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
MUSE_CHANNELS = Channels(
    start="<|start|>",
    channel=" to=",
    constrain="",
    message="<|message|>",
    ends=("<|eom|>", "<|eot|>"),
    role="assistant",
    reasoning="self",
    answer="user",
    recipient="to=",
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
MUSE_THINK = ReasoningSyntax(" to=self<|message|>", "<|eom|>", channels=MUSE_CHANNELS)
KIMI_K3_THINK = ReasoningSyntax(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    answer=Markers("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    dropped=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
MINIMAX_M3_THINK = ReasoningSyntax("<mm:think>", "</mm:think>", lone_closer=True)
HY3_THINK = ReasoningSyntax("<think:opensource>", "</think:opensource>")
SEED_OSS_THINK = ReasoningSyntax("<seed:think>", "</seed:think>")
COHERE3_THINK = ReasoningSyntax(
    "<|START_THINKING|>", "<|END_THINKING|>", answer=Markers("<|START_RESPONSE|>", "<|END_RESPONSE|>")
)
COHERE4_THINK = replace(COHERE3_THINK, answer=Markers("<|START_TEXT|>", "<|END_TEXT|>"))
APERTUS_THINK = ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>")
APRIEL_THINK = ReasoningSyntax(
    "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", dropped=("[END FINAL RESPONSE]",)
)
HUNYUAN_THINK = replace(THINK, answer=Markers("<answer>", "</answer>"))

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
SEED_OSS_CALLS = replace(QWEN_XML_CALLS, wrapper=Markers("<seed:tool_call>", "</seed:tool_call>"))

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
DEEPSEEK_V41_CALLS = replace(
    DEEPSEEK_V32_CALLS,
    section=Markers("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
    call=Markers('<｜DSML｜ invoke name="', "</｜DSML｜ invoke>"),
    arguments=Tagged(
        key=Markers('<｜DSML｜ parameter name="', '"'),
        value=Markers(' string="true">', "</｜DSML｜ parameter>"),
        json_open=' string="false">',
    ),
)

MUSE_CALLS = CallSyntax(
    section=Markers("<atem:function_calls>", "</atem:function_calls>"),
    call=Markers('<atem:invoke name="', "</atem:invoke>"),
    name=Name(close='">'),
    arguments=Tagged(key=Markers('<atem:parameter name="', '">'), value=Markers("", "</atem:parameter>")),
    layout="\n",
    separator="<|eom|><|start|>assistant",
    channels=MUSE_CHANNELS,
)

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
LFM2_CALLS = replace(PYTHONIC_CALLS, wrapper=None, section=Markers("<|tool_call_start|>", "<|tool_call_end|>"))
OLMO3_CALLS = CallSyntax(
    section=Markers("<function_calls>", "</function_calls>"),
    arguments=Literals(Markers("(", ")"), assign="=", comma=", "),
    separator="\n",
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
FUNCTIONGEMMA_CALLS = CallSyntax(
    call=Markers("<start_function_call>", "<end_function_call>"),
    name=Name(keyword="call:"),
    arguments=Literals(Markers("{", "}"), assign=":", quote="<escape>"),
)

GLM47_CALLS = CallSyntax(
    call=Markers("<tool_call>", "</tool_call>"),
    arguments=Tagged(key=Markers("<arg_key>", "</arg_key>"), value=Markers("<arg_value>", "</arg_value>")),
)
GLM45_CALLS = replace(GLM47_CALLS, layout="\n", separator="\n")


def _hy3_calls(suffix: str) -> CallSyntax:
    """Hy3's release puts a suffix in every tag, and its preview puts none."""

    def element(name: str) -> Markers:
        return Markers(f"<{name}{suffix}>", f"</{name}{suffix}>")

    return CallSyntax(
        section=element("tool_calls"),
        call=element("tool_call"),
        name=Name(close=element("tool_sep").open),
        arguments=Tagged(key=element("arg_key"), value=element("arg_value")),
        layout="\n",
        separator="\n",
    )


HY3_CALLS = _hy3_calls(":opensource")
HY3_PREVIEW_CALLS = _hy3_calls("")

KIMI_K2_CALLS = CallSyntax(
    section=Markers("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=Markers("<|tool_call_begin|>", "<|tool_call_end|>"),
    name=Name(namespace="functions.", id_open=":", id="0", close="<|tool_call_argument_begin|>"),
    arguments=Json(),
)
KIMI_K3_CALLS = CallSyntax(
    section=Markers("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    around=Markers("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    call=Markers('<|open|>call tool="', "<|close|>call<|sep|>"),
    name=Name(id_open='" index="', id="1", close='"<|sep|>'),
    arguments=Tagged(
        key=Markers('<|open|>argument key="', '"'),
        value=Markers(' type="string"<|sep|>', "<|close|>argument<|sep|>"),
        json_open=' type="{type}"<|sep|>',
    ),
)

MINIMAX_M2_CALLS = CallSyntax(
    section=Markers("<minimax:tool_call>", "</minimax:tool_call>"),
    call=Markers('<invoke name="', "</invoke>"),
    name=Name(close='">'),
    arguments=Tagged(key=Markers('<parameter name="', '">'), value=Markers("", "</parameter>")),
    layout="\n",
    separator="\n",
)
MINIMAX_M3_CALLS = CallSyntax(
    section=Markers("]<]minimax[>[<tool_call>", "]<]minimax[>[</tool_call>"),
    call=Markers(']<]minimax[>[<invoke name="', "]<]minimax[>[</invoke>"),
    name=Name(close='">'),
    arguments=Elements(tag_open="]<]minimax[>[<"),
    layout="\n",
    separator="\n",
)

_JSON_LIST = CallSyntax(listed=True, arguments=JsonObject(), separator=", ")
# Granite 3.1's weights write the variant, though its template asks for the token.
GRANITE_CALLS = replace(_JSON_LIST, section=Markers("<|tool_call|>", ""), variant=HERMES_CALLS.call)
NEMOTRON_CALLS = replace(_JSON_LIST, section=Markers("<TOOLCALL>", "</TOOLCALL>"))
PHI4_MINI_CALLS = replace(
    _JSON_LIST, section=Markers("<|tool_call|>", "<|/tool_call|>"), variant=Markers("functools[", "")
)
COHERE_CALLS = replace(
    _JSON_LIST,
    section=Markers("<|START_ACTION|>", "<|END_ACTION|>"),
    arguments=JsonObject("tool_name", ("parameters", "arguments")),
)
APERTUS_CALLS = replace(
    _JSON_LIST, section=Markers("<|tools_prefix|>", "<|tools_suffix|>"), arguments=JsonObject(name_key="")
)
HUNYUAN_CALLS = replace(_JSON_LIST, section=Markers("<tool_calls>", "</tool_calls>"))
MINIMAX_M1_CALLS = replace(HUNYUAN_CALLS, listed=False, layout="\n", separator="\n")

REASONING_PARSERS: dict[str, ReasoningSyntax] = {
    "apertus": APERTUS_THINK,
    "apriel": APRIEL_THINK,
    "cohere_command3": COHERE3_THINK,
    "cohere_command4": COHERE4_THINK,
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "deepseek_v4": THINK,
    "deepseek_v41": THINK,
    "ernie45": GRANITE33_THINK,
    "gemma4": GEMMA4_THINK,
    "glm45": THINK,
    "glm47": THINK,
    "granite": GRANITE_THINK,
    "granite33": GRANITE33_THINK,
    "hunyuan_a13b": HUNYUAN_THINK,
    "hy_v3": THINK,
    "hy_v3_opensource": HY3_THINK,
    "kimi_k2": THINK,
    "kimi_k3": KIMI_K3_THINK,
    "minimax_m2": THINK,
    "minimax_m3": MINIMAX_M3_THINK,
    "mistral": MISTRAL_THINK,
    "muse": MUSE_THINK,
    "muse_glimmer": MUSE_THINK,
    "musespark": MUSE_THINK,
    "nemotron_v3": THINK,
    "olmo3": THINK,
    "openai_gptoss": HARMONY_THINK,
    "qwen3": THINK,
    "seed_oss": SEED_OSS_THINK,
}

TOOL_PARSERS: dict[str, CallSyntax] = {
    "apertus": APERTUS_CALLS,
    "apriel": HUNYUAN_CALLS,
    "cohere_command3": COHERE_CALLS,
    "cohere_command4": COHERE_CALLS,
    "deepseek_v3": DEEPSEEK_V3_CALLS,
    "deepseek_v31": DEEPSEEK_V31_CALLS,
    "deepseek_v32": DEEPSEEK_V32_CALLS,
    "deepseek_v4": DEEPSEEK_V4_CALLS,
    "deepseek_v41": DEEPSEEK_V41_CALLS,
    "ernie45": HERMES_CALLS,
    "functiongemma": FUNCTIONGEMMA_CALLS,
    "gemma4": GEMMA4_CALLS,
    "glm45": GLM45_CALLS,
    "glm47": GLM47_CALLS,
    "granite": GRANITE_CALLS,
    "granite4": HERMES_CALLS,
    "hermes": HERMES_CALLS,
    "hunyuan_a13b": HUNYUAN_CALLS,
    "hy_v3": HY3_PREVIEW_CALLS,
    "hy_v3_opensource": HY3_CALLS,
    "kimi_k2": KIMI_K2_CALLS,
    "kimi_k3": KIMI_K3_CALLS,
    "lfm2": LFM2_CALLS,
    "llama3_json": LLAMA3_CALLS,
    "llama4_json": LLAMA3_CALLS,
    "llama4_pythonic": PYTHONIC_CALLS,
    "minimax": MINIMAX_M1_CALLS,
    "minimax_m2": MINIMAX_M2_CALLS,
    "minimax_m3": MINIMAX_M3_CALLS,
    "mistral": MISTRAL_CALLS,
    "muse": MUSE_CALLS,
    "muse_glimmer": MUSE_CALLS,
    "musespark": MUSE_CALLS,
    "nemotron_json": NEMOTRON_CALLS,
    "olmo3": OLMO3_CALLS,
    "openai": HARMONY_CALLS,
    "phi4_mini_json": PHI4_MINI_CALLS,
    "pythonic": PYTHONIC_CALLS,
    "qwen3_coder": QWEN_XML_CALLS,
    "qwen3_xml": QWEN_XML_CALLS,
    "seed_oss": SEED_OSS_CALLS,
}
