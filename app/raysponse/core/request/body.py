"""What the bodies of all generating routes share, with the fields of vLLM, SGLang and llama.cpp."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from raysponse.core.request.answer_format import (
    ANY_OBJECT,
    AnswerFields,
    Choices,
    Pattern,
    ResponseFormat,
    Schema,
    StructuredOutputs,
    is_gbnf,
    pattern_fields,
    regex_of,
    schema_fields,
)
from raysponse.core.request.items import Message, Reasoning, Refusal, Text, text_of
from raysponse.core.request.settings import NAMES, Settings
from raysponse.core.request.tools import ToolChoice
from raysponse.core.request.turn import Turn
from raysponse.core.wire import JsonDict, Name, refuse, unsupported

NeutralValues = Mapping[str, tuple[Any, ...]]

# Fields of other servers that would change the answer, each with the values at which it changes nothing.
UNSUPPORTED: NeutralValues = {
    "moderation": (False, []),
    # vLLM
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "documents": ([],),
    "guided_decoding": ({},),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "media_io_kwargs": ({},),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # SGLang
    "custom_logit_processor": ("",),
    "input_ids": ([],),
    "lora_path": ("", []),
    "min_new_tokens": (0,),
    "no_stop_trim": (False,),
    "sampling_params": ({},),
    "session_params": ({},),
    "stop_regex": ("", []),
    # llama.cpp
    "adaptive_target": (-1,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    # Ollama's and Anthropic's own APIs
    "format": ("",),
    "images": ([],),
    "output_format": ({},),
    "system": ("", []),
    "template": ("",),
}
UNSUPPORTED_OUTPUT_OPTIONS: NeutralValues = {
    "structural_tag": (),
    "whitespace_pattern": (),
    "disable_additional_properties": (False,),
}
PREFILL_FLAGS = ("prefix", "partial")  # On the last message. DeepSeek's and Mistral's name, and Moonshot's.
ADVICE = {
    "bad_words": "Use `logit_bias`.",
    "documents": "Put them in a message.",
    "format": "Use `response_format`.",
    "guided_decoding": "Use `structured_outputs`.",
    "images": "Put them in a message.",
    "instructions": "Put them in a system message, or use /v1/responses.",
    "lora": "Name the adapter in `model`.",
    "lora_path": "Name the adapter in `model`.",
    "output_format": "Use `response_format`.",
    "prompt_logprobs": "Use `echo` with `logprobs` on /v1/completions.",
    "sampling_params": "Give its settings at the top level.",
    "system": "Put it in a system message.",
    "truncate_prompt_tokens": "Use `truncation` on /v1/responses.",
}


def refuse_unless_neutral(data: JsonDict, neutral_values: NeutralValues, prefix: str = "") -> None:
    """Refuses the first of these fields that asks for something, and removes those that don't."""
    for name in sorted(data.keys() & neutral_values.keys()):
        value = data.pop(name)
        if value is not None and value not in neutral_values[name]:
            unsupported(prefix + name, ADVICE.get(name, ""))


class GenerationBody(Settings):
    """A request to generate, on any route."""

    model: Name | None = None
    prompt_cache_key: Name | None = None

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: Pattern | None = None
    guided_choice: Choices | None = None
    guided_grammar: Pattern | None = None
    regex: Pattern | None = None

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        refuse_unless_neutral(data, UNSUPPORTED)
        _refuse_nested_settings(data)
        outputs = data.get("structured_outputs")
        if isinstance(outputs, dict):
            outputs = dict(outputs)
            data["structured_outputs"] = outputs
            refuse_unless_neutral(outputs, UNSUPPORTED_OUTPUT_OPTIONS, "structured_outputs.")
            if is_gbnf(outputs.get("grammar")):
                _set_grammar(data, outputs.pop("grammar"), "structured_outputs.grammar")
        if is_gbnf(data.get("guided_grammar")):
            _set_grammar(data, data.pop("guided_grammar"), "guided_grammar")
        if "ebnf" in data:
            _set_grammar(data, data.pop("ebnf"), "ebnf")
        return super().normalize(data)

    def answer_fields(self, own: AnswerFields | None = None) -> AnswerFields:
        """The Turn's fields for the one constraint that was given. `own` is from a field of the route itself."""
        given = [fields for fields in (own, *self._constraints()) if fields]
        if len(given) > 1:
            refuse(given[1]["schema_param"], f"It can't be combined with {given[0]['schema_param']}.")
        return given[0] if given else {}

    def _constraints(self) -> Iterator[AnswerFields]:
        outputs = self.structured_outputs
        yield self.response_format.answer_fields()
        schemas = {
            "structured_outputs.json": outputs.json_schema,
            "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
            "guided_json": self.guided_json,
        }
        regexes = {
            "structured_outputs.regex": outputs.regex,
            "structured_outputs.choice": regex_of(outputs.choice) if outputs.choice else None,
            "guided_regex": self.guided_regex,
            "guided_choice": regex_of(self.guided_choice) if self.guided_choice else None,
            "regex": self.regex,
        }
        grammars = {"structured_outputs.grammar": outputs.grammar, "guided_grammar": self.guided_grammar}
        yield from (schema_fields(schema, param) for param, schema in schemas.items() if schema is not None)
        yield from (pattern_fields("regex", regex, param) for param, regex in regexes.items() if regex)
        yield from (pattern_fields("lark", grammar, param) for param, grammar in grammars.items() if grammar)


def _refuse_nested_settings(data: JsonDict) -> None:
    """Ollama's `options` may also hold what changes no answer, such as `num_ctx`."""
    options = data.get("options")
    if isinstance(options, dict):
        for name in (*NAMES, "num_predict"):
            if options.get(name) is not None:
                unsupported(f"options.{name}", "Give settings at the top level.")


def _set_grammar(data: JsonDict, grammar: Any, param: str) -> None:
    """GBNF under another name becomes the `grammar` setting."""
    for rival in ("grammar", "json_schema"):
        if data.get(rival, "") != "":
            refuse(param, f"It can't be combined with another {rival}.")
    if not isinstance(grammar, str):
        refuse(param, "Input should be a valid string.")
    data["grammar"] = grammar


def _read_prefill_flag(data: JsonDict, field: str) -> None:
    """A flag on the last message becomes `continue_final_message`."""
    messages = data.get(field)
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        return
    last = dict(messages[-1])
    for flag in PREFILL_FLAGS:
        if last.get(flag) is not True:
            continue
        param = f"{field}[{len(messages) - 1}].{flag}"
        if last.get("role") != "assistant":
            refuse(param, "Only the assistant's message can be continued.")
        if data.get("continue_final_message") is False:
            refuse(param, "It contradicts continue_final_message.")
        del last[flag]
        data[field] = [*messages[:-1], last]
        data["continue_final_message"] = True


class DialogueBody(GenerationBody):
    """A request whose input goes through a chat template."""

    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = False

    @classmethod
    def normalize(cls, data: JsonDict) -> JsonDict:
        _read_prefill_flag(data, "messages" if "messages" in cls.model_fields else "input")
        return super().normalize(data)

    def continued(self, turn: Turn) -> Turn:
        """The turn with its last message as the prefill, if the request asks for that."""
        last = turn.items[-1] if turn.items else None
        reply = last if isinstance(last, Message) and last.role == "assistant" else None
        if not self.continue_final_message:
            if self.add_generation_prompt is False:
                unsupported("add_generation_prompt", "It can be false only with continue_final_message.")
            if self.echo and reply:
                unsupported("echo", "It repeats a message only with continue_final_message.")
            return replace(turn, ignored=turn.ignored | {"echo"}) if self.echo else turn

        param = "continue_final_message"
        for rival in ("add_generation_prompt", "prefill_assistant"):
            if getattr(self, rival):
                refuse(param, f"It can't be combined with {rival}.")
        earlier = turn.items[:-1]
        has_reasoning = bool(earlier) and isinstance(earlier[-1], Reasoning)
        if not reply or has_reasoning or not all(isinstance(part, Text | Refusal) for part in reply.content):
            refuse(param, "The last message should be the assistant's, and hold only text.")
        settings = self.model_copy(update={"prefill_assistant": text_of(reply.content)})
        return replace(turn, items=earlier, settings=settings, repeats_prefill=self.echo)
