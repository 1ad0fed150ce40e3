"""The built-in families."""

from dataclasses import replace

from raysponse.formats.spelling import builtin_syntaxes as syntaxes
from raysponse.formats.spelling.builtin_syntaxes import THINK
from raysponse.formats.spelling.family import Family, ThinkingSwitch

ON_BY_DEFAULT = ThinkingSwitch(default=True)
THINKING = ThinkingSwitch("thinking")


def _thinking(family: Family, name: str, switch: ThinkingSwitch | None = None) -> Family:
    """The sibling whose template knows of <think>."""
    marks = (*family.marks, THINK.close)
    return replace(family, name=name, reasoning=THINK, marks=marks, thinking=switch or family.thinking)


HERMES = Family("hermes", calls=syntaxes.HERMES_CALLS, marks=("<tool_call>",), stops=("<|im_end|>",))
QWEN3 = replace(HERMES, name="qwen3", reasoning=THINK, marks=(THINK.close,))
THINK_OPENER = replace(QWEN3, name="think_opener", marks=(THINK.open,))  # Its template only opens the reasoning.
QWEN3_CODER = replace(HERMES, name="qwen3_coder", calls=syntaxes.QWEN_XML_CALLS, marks=("<function=", "<parameter="))
QWEN35 = _thinking(QWEN3_CODER, "qwen35", ON_BY_DEFAULT)  # Its templates differ in their defaults.

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    calls=syntaxes.DEEPSEEK_V3_CALLS,
    marks=("<｜tool▁calls▁begin｜>", "```json"),
    stops=("<｜end▁of▁sentence｜>",),
)
DEEPSEEK_R1 = _thinking(DEEPSEEK_V3, "deepseek_r1", ON_BY_DEFAULT)
DEEPSEEK_V31 = Family(
    "deepseek_v31",
    THINK,
    syntaxes.DEEPSEEK_V31_CALLS,
    marks=("<｜tool▁calls▁begin｜>",),
    stops=DEEPSEEK_V3.stops,
    thinking=replace(THINKING, default=False),
)
DEEPSEEK_V32 = replace(
    DEEPSEEK_V31, name="deepseek_v32", calls=syntaxes.DEEPSEEK_V32_CALLS, marks=("｜DSML｜", "function_calls>")
)
DEEPSEEK_V4 = replace(DEEPSEEK_V31, name="deepseek_v4", calls=syntaxes.DEEPSEEK_V4_CALLS, marks=("｜DSML｜",))
DEEPSEEK_V41 = replace(
    DEEPSEEK_V31,
    name="deepseek_v41",
    calls=syntaxes.DEEPSEEK_V41_CALLS,
    marks=("｜DSML｜", " calls>"),
    thinking=THINKING,
)

MUSE_GLIMMER = Family(
    "muse_glimmer",
    syntaxes.MUSE_THINK,
    syntaxes.MUSE_CALLS,
    marks=("<atem:invoke", "to=self"),
    stops=("<|eot|>",),
    not_stops=("<|eom|>",),
    thinking=ThinkingSwitch("reasoning_strength", on="high", off="low"),  # It can't stop thinking.
)
MUSE_SPARK = replace(
    MUSE_GLIMMER,
    name="muse_spark",
    marks=(*MUSE_GLIMMER.marks, "reasoning_effort"),
    thinking=ThinkingSwitch("reasoning_effort", on="high", off="low"),
)

HARMONY = Family(
    "harmony",
    syntaxes.HARMONY_THINK,
    syntaxes.HARMONY_CALLS,
    marks=("<|start|>", "<|channel|>", "<|message|>"),
    stops=("<|return|>", "<|call|>"),
    not_stops=("<|end|>",),
    thinking=ThinkingSwitch("reasoning_effort", on="medium", off="low"),  # It can't stop thinking.
)

LLAMA3 = Family(
    "llama3",
    calls=syntaxes.LLAMA3_CALLS,
    marks=("<|start_header_id|>", "ipython"),
    stops=("<|eot_id|>", "<|eom_id|>"),
)
LLAMA4 = Family("llama4", calls=syntaxes.PYTHONIC_CALLS, marks=("<|header_start|>",), stops=("<|eot|>", "<|eom|>"))
LLAMA4_JSON = replace(LLAMA4, name="llama4_json", calls=LLAMA3.calls, marks=(*LLAMA4.marks, '"parameters": '))

MISTRAL_OLD = Family(
    "mistral_old",
    calls=syntaxes.MISTRAL_OLD_CALLS,
    marks=("[TOOL_CALLS]",),
    stops=("</s>",),
    call_id="c{number:08}",  # Nine letters and digits, or the template raises.
)
MISTRAL = replace(MISTRAL_OLD, name="mistral", calls=syntaxes.MISTRAL_CALLS, marks=("[TOOL_CALLS]", "[ARGS]"))
MISTRAL_IDS = replace(MISTRAL, name="mistral_ids", calls=syntaxes.MISTRAL_ID_CALLS, marks=(*MISTRAL.marks, "[CALL_ID]"))
MISTRAL_REASONING = replace(
    MISTRAL, name="mistral_reasoning", reasoning=syntaxes.MISTRAL_THINK, marks=("[THINK]", "[/THINK]")
)

GEMMA4 = Family(
    "gemma4",
    syntaxes.GEMMA4_THINK,
    syntaxes.GEMMA4_CALLS,
    marks=("<|tool_call>", "<|turn>"),
    stops=("<turn|>", "<|tool_response>"),  # Results stand inside the model's turn.
    thinking=ThinkingSwitch(default=False),
)

GLM47 = Family(
    "glm47",
    THINK,
    syntaxes.GLM47_CALLS,
    marks=("<arg_key>", "<arg_value>"),
    stops=("<|user|>", "<|observation|>", "<|endoftext|>"),
)
GLM45 = replace(GLM47, name="glm45", calls=syntaxes.GLM45_CALLS, marks=("</arg_key>\n<arg_value>",))

KIMI_K2 = Family(
    "kimi_k2",
    calls=syntaxes.KIMI_K2_CALLS,
    marks=("<|tool_calls_section_begin|>",),
    stops=("<|im_end|>",),
    call_id="functions.{name}:{number}",
)
KIMI_K2_THINKING = _thinking(KIMI_K2, "kimi_k2_thinking", THINKING)
KIMI_K3 = Family(
    "kimi_k3",
    syntaxes.KIMI_K3_THINK,
    syntaxes.KIMI_K3_CALLS,
    marks=("<|open|>", "<|sep|>", "<|end_of_msg|>"),
    stops=("<|end_of_msg|>",),
    thinking=THINKING,
)

MINIMAX_M2 = Family("minimax_m2", THINK, syntaxes.MINIMAX_M2_CALLS, marks=("<minimax:tool_call>",), stops=("[e~[",))
MINIMAX_M3 = Family(
    "minimax_m3",
    syntaxes.MINIMAX_M3_THINK,
    syntaxes.MINIMAX_M3_CALLS,
    marks=("]<]minimax[>[",),
    stops=MINIMAX_M2.stops,
    thinking=ThinkingSwitch("thinking_mode", on="enabled", off="disabled"),
)

HY3_PREVIEW = Family(
    "hy3_preview",
    THINK,
    syntaxes.HY3_PREVIEW_CALLS,
    marks=("<tool_sep", "<｜hy_"),
    stops=("<｜hy_eos｜>",),
    thinking=ThinkingSwitch("reasoning_effort", on="high", off="no_think"),
)
HY3 = replace(
    HY3_PREVIEW,
    name="hy3",
    reasoning=syntaxes.HY3_THINK,
    calls=syntaxes.HY3_CALLS,
    marks=(*HY3_PREVIEW.marks, ":opensource"),
    stops=("<｜hy_eos:opensource｜>",),
    parsers=("hy_v3",),
)

LFM2 = Family("lfm2", calls=syntaxes.LFM2_CALLS, marks=("<|tool_call_start|>",), stops=HERMES.stops)
LFM2_THINKING = _thinking(LFM2, "lfm2_thinking")
# These templates list the tools, and print no calls.
LFM2_LIST = replace(LFM2, name="lfm2_list", marks=("List of tools: ", "<|im_start|>"))
LFM2_LIST_THINKING = _thinking(LFM2_LIST, "lfm2_list_thinking")

NEMOTRON = Family(
    "nemotron", calls=syntaxes.NEMOTRON_CALLS, marks=("<TOOLCALL>",), stops=("<SPECIAL_12>", "<|eot_id|>")
)
NEMOTRON_THINKING = _thinking(NEMOTRON, "nemotron_thinking")

OLMO3 = Family("olmo3", calls=syntaxes.OLMO3_CALLS, marks=("<functions>", "<function_calls>"), stops=HERMES.stops)
OLMO3_THINK = replace(OLMO3, name="olmo3_think", reasoning=THINK, marks=(*OLMO3.marks, THINK.open))

SEED_OSS = Family(
    "seed_oss", syntaxes.SEED_OSS_THINK, syntaxes.SEED_OSS_CALLS, marks=("<seed:tool_call>",), stops=("<seed:eos>",)
)

PHI4_MINI = Family("phi4_mini", calls=syntaxes.PHI4_MINI_CALLS, marks=("<|tool|>", "<|/tool|>"), stops=("<|end|>",))
PHI4_MINI_THINKING = _thinking(PHI4_MINI, "phi4_mini_thinking")

COHERE3 = Family(
    "cohere_command3",
    syntaxes.COHERE3_THINK,
    syntaxes.COHERE_CALLS,
    marks=("<|START_ACTION|>",),
    stops=("<|END_OF_TURN_TOKEN|>",),
)
COHERE4 = replace(
    COHERE3,
    name="cohere_command4",
    reasoning=syntaxes.COHERE4_THINK,
    marks=(*COHERE3.marks, "<|START_TEXT|>"),
    thinking=ThinkingSwitch("reasoning"),
)

APERTUS = Family(
    "apertus", syntaxes.APERTUS_THINK, syntaxes.APERTUS_CALLS, marks=("<|tools_prefix|>",), stops=("<|assistant_end|>",)
)
APRIEL = Family(
    "apriel", syntaxes.APRIEL_THINK, syntaxes.HUNYUAN_CALLS, marks=("[BEGIN FINAL RESPONSE]",), stops=("<|end|>",)
)
HUNYUAN = Family(
    "hunyuan_a13b",
    syntaxes.HUNYUAN_THINK,
    syntaxes.HUNYUAN_CALLS,
    marks=("<tool_calls>", "<|extra_0|>"),
    stops=("<|eos|>",),
)
MINIMAX_M1 = Family(
    "minimax_m1",
    THINK,
    syntaxes.MINIMAX_M1_CALLS,
    marks=("<tool_calls>", "<beginning_of_sentence>"),
    stops=("<end_of_sentence>",),
)
ERNIE45 = replace(
    QWEN3, name="ernie45", reasoning=syntaxes.GRANITE33_THINK, marks=("<|im_start|>", "<response>", THINK.close)
)
FUNCTIONGEMMA = Family(
    "functiongemma",
    calls=syntaxes.FUNCTIONGEMMA_CALLS,
    marks=("<start_function_call>",),
    stops=("<end_of_turn>", "<start_function_response>"),
)

GRANITE3 = Family(
    "granite3", calls=syntaxes.GRANITE_CALLS, marks=("<|start_of_role|>", "<|tool_call|>"), stops=("<|end_of_text|>",)
)
GRANITE32 = replace(
    GRANITE3,
    name="granite32",
    reasoning=syntaxes.GRANITE_THINK,
    marks=("Here is my thought process",),
    thinking=THINKING,
)
GRANITE33 = replace(
    GRANITE32, name="granite33", reasoning=syntaxes.GRANITE33_THINK, marks=("<|start_of_role|>", "<response>")
)

# In the order of detection: a family comes before any whose marks its models have too.
FAMILIES: tuple[Family, ...] = (
    *(MUSE_SPARK, MUSE_GLIMMER, HARMONY),
    *(DEEPSEEK_V41, DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_R1, DEEPSEEK_V3, DEEPSEEK_V31),
    *(KIMI_K3, KIMI_K2_THINKING, KIMI_K2),
    *(MINIMAX_M3, MINIMAX_M2),
    *(HY3, HY3_PREVIEW),
    *(LFM2_THINKING, LFM2, LFM2_LIST_THINKING, LFM2_LIST),
    *(NEMOTRON_THINKING, NEMOTRON),
    *(OLMO3_THINK, OLMO3),
    SEED_OSS,
    *(PHI4_MINI_THINKING, PHI4_MINI),
    *(COHERE4, COHERE3),
    *(APERTUS, APRIEL, HUNYUAN, MINIMAX_M1),
    *(GEMMA4, FUNCTIONGEMMA),
    *(GLM45, GLM47),
    *(MISTRAL_REASONING, MISTRAL_IDS, MISTRAL, MISTRAL_OLD),
    *(GRANITE32, GRANITE33, GRANITE3),
    *(LLAMA4_JSON, LLAMA4, LLAMA3),
    *(QWEN35, QWEN3_CODER, ERNIE45, QWEN3, THINK_OPENER, HERMES),
)
