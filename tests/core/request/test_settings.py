import pytest

from raysponse.core.errors import ApiError
from raysponse.core.request.settings import Settings
from raysponse.core.wire import read

TOO_BIG = "é" * (1 << 19) + "x"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_k": True}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reasoning_budget": -2}, "reasoning_budget"),
        ({"reasoning": {"generate_summary": "long"}}, "reasoning.generate_summary"),
        ({"dry": {"colour": 1}}, "dry.colour"),
        ({"dry": 1, "dry_base": 2}, "dry"),
        ({"dry_sequence_breakers": ["a", 1]}, "dry_sequence_breakers[1]"),
        ({"samplers": ["dice"]}, "samplers[0]"),
        ({"sampler_sequence": "kz"}, "sampler_sequence"),
        ({"sampler_sequence": "k" * 17}, "sampler_sequence"),
        ({"logit_bias": {"crab": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"logit_bias": [[1]]}, "logit_bias"),
        ({"stop": "s" * 257}, "stop"),
        ({"generation_config": "{"}, "generation_config"),
        ({"generation_config": {"max_new_tokens": 0}}, "generation_config.max_new_tokens"),
        ({"generation_config": {"do_sample": 0}}, "generation_config.do_sample"),
        ({"enable_thinking": "no"}, "enable_thinking"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"a": TOO_BIG}}, "chat_template_kwargs"),
        ({"chat_template": TOO_BIG}, "chat_template"),
        ({"grammar": TOO_BIG}, "grammar"),
        ({"json_schema": {"const": TOO_BIG}}, "json_schema"),
        ({"grammar": "root ::= 'a'", "json_schema": {}}, "grammar"),
        ({"prefill_assistant": {"role": "user", "content": "a"}}, "prefill_assistant.role"),
        ({"adaptive": {"target": 0.5}}, "adaptive"),
        ({"backend_sampling": True}, "backend_sampling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field_as_it_was_written(body, param):
    with pytest.raises(ApiError) as refusal:
        read(Settings, body)
    assert (refusal.value.param, refusal.value.status) == (param, 400)
    assert refusal.value.message.startswith(param)


@pytest.mark.parametrize(
    ("body", "meaning", "ignored"),
    [
        ({"max_tokens": 1, "max_completion_tokens": 2}, {"max_output_tokens": 2}, ["max_tokens"]),
        ({"max_tokens": 1, "max_output_tokens": None, "backend_sampling": False}, {"max_output_tokens": 1}, []),
        ({"reasoning": {"max_tokens": 1}, "thinking_budget": 0}, {"reasoning_budget": 0}, ["reasoning.max_tokens"]),
        (
            {"reasoning": {"effort": "low"}, "reasoning_effort": "max"},
            {"reasoning_effort": "low"},
            ["reasoning_effort"],
        ),
        ({"dry": {"base": 2}, "dry_base": 3, "dry_multiplier": 1}, {"dry": {"base": 2, "multiplier": 1}}, ["dry_base"]),
        ({"sampler_sequence": "tyk"}, {"samplers": ["temp", "typ_p", "top_k"]}, []),
        ({"sampler_sequence": "t", "samplers": []}, {"samplers": []}, ["sampler_sequence"]),
        ({"logit_bias": [[3, False], [4, 1]], "stop": "a"}, {"logit_bias": {"3": -100, "4": 1}, "stop": ["a"]}, []),
        ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}, []),
        (
            {
                "generation_config": '{"do_sample": false, "max_new_tokens": 5, "top_k": 3, "num_beams": 2}',
                "max_tokens": 9,
            },
            {"temperature": 0, "top_k": 3, "max_output_tokens": 9},
            ["generation_config.max_new_tokens", "generation_config.num_beams"],
        ),
    ],
)
def test_spellings_mean_the_same_and_a_loser_is_reported(body, meaning, ignored):
    settings = read(Settings, body)
    assert (settings.given(), sorted(settings.ignored())) == (read(Settings, meaning).given(), ignored)
