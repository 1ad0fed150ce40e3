import json

import pytest

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.job import Sampling
from raysponse.core.request.settings import Settings
from raysponse.core.wire import read
from raysponse.service.defaults.profiles import packages
from raysponse.service.defaults.resolve import Defaults, check_defaults
from support import checkpoints

QWEN3 = {"family": "qwen3", "config": {"model_type": "qwen3"}}
OFF, ON = ({"chat_template_kwargs": {"enable_thinking": on}} for on in (False, True))


@pytest.fixture
def resolve(tmp_path):
    def resolve(
        request=None, deployment=None, *, family="hermes", config=None, stated=None, completion=False, **options
    ):
        checkpoint = checkpoints.write_checkpoint(tmp_path, options.pop("template", checkpoints.CAPABLE))
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        (tmp_path / "generation_config.json").write_text(json.dumps(stated or {}))
        return Defaults(checkpoint, family, deployment, **options).resolve(read(Settings, request or {}), completion)

    return resolve


def shown(resolved, *names):
    return [tuple(resolved.explained()[name].values()) for name in names]


def test_each_setting_takes_the_first_value_found(resolve):
    request, deployment = {"temperature": 0, "top_p": None, **OFF}, {"temperature": 2, "top_p": 0.5}
    resolved = resolve(request, deployment, stated={"top_k": 20, "repetition_penalty": 1.1, "eos_token_id": 2}, **QWEN3)
    assert shown(resolved, "temperature", "top_p", "min_p", "repeat_penalty", "typical_p") == [
        *((0, "request"), (0.5, "deployment"), (0, "package"), (1.1, "package"), (1, "fallback"))
    ]
    assert resolved.sampling == Sampling(temperature=0, top_k=20, top_p=0.5, repeat_penalty=1.1)


def test_only_variables_merge(resolve):
    deployment = {"chat_template_kwargs": {"a": 1, "b": 1, "reasoning_effort": "low"}, "dry_base": 3, "stop": "x"}
    request = {"chat_template_kwargs": {"a": None, "b": 2}, "dry_multiplier": 1, "stop": [], "reasoning_effort": "high"}
    resolved = resolve(request, deployment)
    assert (resolved.prompt_options.variables, resolved.settings.stop) == ({"a": 1, "b": 2}, [])
    assert resolved.sampling.dry_base == 1.75 and resolved.sampling.dry_breakers


def test_a_requests_shape_replaces_both_defaults(resolve):
    shapes = [("grammar", "root ::= 'a'"), ("json_schema", {})]
    for (name, value), (other, default) in (shapes, shapes[::-1]):
        assert shown(resolve({name: value}, {other: default}), name, other) == [(value, "request"), (None, "fallback")]


@pytest.mark.parametrize(
    ("request_", "deployment", "thinking", "budget", "ignored"),
    [
        ({}, {}, None, 4096, []),
        ({}, {"reasoning_budget": 9}, None, 9, []),
        ({}, {"reasoning_enabled": True}, True, 4096, []),
        ({}, {"reasoning_enabled": False, "reasoning_budget": 9}, False, 0, []),
        ({}, {"reasoning_effort": "none"}, False, 0, []),
        ({}, OFF, False, 0, []),
        (OFF, {"reasoning_enabled": True}, False, 0, []),
        (ON, {"reasoning_budget": 0}, True, 4096, []),
        ({"reasoning": {"effort": "low"}}, {"reasoning_enabled": False, "reasoning_budget": 9, **OFF}, True, 1024, []),
        ({"reasoning_effort": "max", "reasoning": {"max_tokens": 7}}, {}, True, 7, []),
        ({"thinking_budget": -1}, {"reasoning_effort": "low"}, True, None, []),
        ({"thinking_budget": 7, "reasoning_effort": "none"}, {}, False, 0, ["thinking_budget"]),
        ({"thinking_budget": 0, "reasoning": {"effort": "high"}, **ON}, {}, False, 0, ["reasoning.effort"]),
        ({"prefill_assistant": "It", "reasoning_effort": "low"}, {}, False, 0, ["reasoning_effort"]),
    ],
)
def test_thinking_is_settled_first_and_chooses_the_profile(resolve, request_, deployment, thinking, budget, ignored):
    resolved = resolve(request_, deployment, **QWEN3)
    assert (resolved.thinking, resolved.budget, sorted(resolved.ignored)) == (thinking, budget, ignored)
    assert resolved.profile == ("qwen3/instruct" if thinking is False else "qwen3/thinking")
    assert resolved.prompt_options.variables.get("enable_thinking", thinking) is thinking


def test_a_model_that_does_not_reason_reports_an_effort(resolve):
    resolved = resolve({"reasoning": {"effort": "high", "max_tokens": 5}}, reasons=False)
    assert (resolved.ignored, resolved.budget) == ({"reasoning.effort", "reasoning.max_tokens"}, None)
    assert not resolve({"reasoning_effort": "none"}, reasons=False).ignored


def test_a_completion_has_no_reasoning_and_no_template(resolve):
    resolved = resolve({"system_prompt": "Be brief.", "thinking_budget": 5}, completion=True, **QWEN3)
    assert (resolved.profile, resolved.budget) == ("qwen3/instruct", None)
    assert resolved.ignored == {"system_prompt", "thinking_budget"}


def test_a_request_brings_a_template_only_where_that_is_allowed(resolve):
    with pytest.raises(ApiError, match="chat_template"):
        resolve({"chat_template": "x"})
    options = resolve({"chat_template": "x"}, {"jinja": False}, allow_request_templates=True).prompt_options
    assert (options.chat_template, options.jinja) == ("x", True)


def test_a_bias_stays_in_the_vocabulary(resolve):
    assert resolve({"logit_bias": {"261": 2}}).sampling.logit_bias == ((261, 2),)
    with pytest.raises(ApiError, match="logit_bias"):
        resolve({"logit_bias": {"262": 2}})
    with pytest.raises(StartupError, match="logit_bias"):
        resolve({}, {"logit_bias": {262: 2}})


@pytest.mark.parametrize(
    "deployment",
    [
        *({"temprature": 1}, {"temprature": []}, {"top_p": 2}, {"dry_base": 0}, {"reasoning_enabled": "yes"}),
        *({"profile": "qwen9"}, {"profile": "qwen3/loud"}, {"chat_template": "{% if %}"}),
    ],
    ids=str,
)
def test_a_bad_default_stops_the_start(deployment):
    with pytest.raises(StartupError, match=f"defaults.{next(iter(deployment))}"):
        check_defaults(deployment)


def test_a_profile_reaches_only_its_models(resolve):
    assert resolve(family="qwen3", config={"model_type": "smollm3"}).profile is None
    assert resolve(template=checkpoints.PLAIN, **QWEN3).profile is None
    assert resolve(stated={"temperature": 1.0}, **QWEN3).profile is None
    assert resolve(family="kimi_k2_thinking", config={"model_type": "kimi_k2"}).profile is None
    assert resolve({}, {"profile": "none"}, **QWEN3).profile is None


def test_a_deployment_names_a_package_or_one_profile(resolve):
    assert resolve(OFF, {"profile": "qwen35"}).profile == "qwen35/instruct"
    assert resolve(OFF, {"profile": "qwen35/coding"}).profile == "qwen35/coding"


@pytest.mark.parametrize("package", packages().values(), ids=packages())
def test_shipped_packages_are_sound(resolve, package):
    assert [key for thinking in (None, True, False) for key in package.profile(thinking)[1].ignored()] == []
    if match := package.match:
        config = {"model_type": match.model_types[0], **dict.fromkeys(match.config_has, 1)}
        assert resolve(family=match.family, config=config).profile == f"{package.name}/{package.default}"
