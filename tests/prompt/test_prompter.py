"""What a checkpoint's files decide: its end tokens, its named templates and the size of its embedding."""

import json

import pytest

from raysponse.core.errors import ApiError, StartupError
from raysponse.core.request.items import Call, Message, Result
from raysponse.core.request.tools import Function
from raysponse.prompt.prompter import Prompter, PromptOptions
from support.checkpoints import CAPABLE, PLAIN, SPECIAL, byte_tokenizer, write_checkpoint

HELLO = [Message(role="user", content="Hi")]
TIDE = Function(type="function", name="tide", description="Tides.")
PAST_CALL = [*HELLO, Call(call_id="a", name="tide"), Result(call_id="a", output="High")]


def turns(end, reply="{{ m.content }}"):
    return f"{{% for m in messages %}}<turn>{{{{ m.role }}}}:{reply}{end}{{% endfor %}}"


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (turns("\n<done>\n"), {"<done>"}),
        (turns(""), {"<turn>"}),
        (turns("{{ '<done>' if loop.last and not add_generation_prompt else '<part>' }}"), {"<part>", "<done>"}),
        (turns("<part><part><done>"), {"<done>"}),
        (
            turns(
                "<part><done>",
                "{{ m.thinking + '<part>' if m.thinking }}{{ m.content }}",
            ),
            {"<done>"},
        ),
    ],
    ids=["named", "only the next turn's start", "another at the very end", "punctuation", "also ends a thought"],
)
def test_the_token_that_ends_a_turn_in_the_template_ends_the_reply(tmp_path, template, ends):
    tokenizer = byte_tokenizer([*SPECIAL, "<turn>", "<part>"], markers=["<done>"])
    prompter = Prompter(write_checkpoint(tmp_path, template, tokenizer=tokenizer))
    assert set(map(tokenizer.id_to_token, prompter.end_tokens)) == {"<|im_end|>", *ends}


def test_an_end_of_text_ends_the_reply_where_it_is_a_special_token(tmp_path):
    tokenizer = byte_tokenizer([*SPECIAL, "<|endoftext|>", "<eos>", "<pad>"], markers=["</s>"])
    prompter = Prompter(write_checkpoint(tmp_path, PLAIN, tokenizer=tokenizer))
    assert set(map(tokenizer.id_to_token, prompter.end_tokens)) == {"<|im_end|>", "<|endoftext|>", "<eos>"}


def test_another_templates_end_of_turn_ends_its_own_replies(tmp_path):
    tokenizer = byte_tokenizer([*SPECIAL, "<done>"])
    prompter = Prompter(write_checkpoint(tmp_path, PLAIN, tokenizer=tokenizer))
    prompt = prompter.render(HELLO, [], PromptOptions(chat_template=turns("<done>")))
    assert set(map(tokenizer.id_to_token, prompt.end_tokens)) == {"<|im_end|>", "<done>"}


@pytest.mark.parametrize("layout", ["a list", "files", "a file beside the config"])
def test_the_tool_use_template_is_only_for_tools(tmp_path, layout):
    default = "default:" + PLAIN
    tool_use = "tool_use:" + CAPABLE
    listed = [{"name": "tool_use", "template": tool_use}, {"name": "default", "template": default}]
    stated = {"a list": listed, "files": None, "a file beside the config": default}
    checkpoint = write_checkpoint(tmp_path, stated[layout])
    if layout != "a list":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    if layout == "files":
        (tmp_path / "chat_template.jinja").write_text(default)
    prompter = Prompter(checkpoint)
    prompts = [prompter.render(HELLO, []), prompter.render(HELLO, [TIDE]), prompter.render(PAST_CALL, [])]
    assert [prompt.text.partition(":")[0] for prompt in prompts] == ["default", "tool_use", "tool_use"]
    assert prompter.template == tool_use


def test_past_calls_keep_a_default_template_that_shows_them(tmp_path):
    listed = [{"name": "default", "template": "default:" + CAPABLE}, {"name": "tool_use", "template": CAPABLE}]
    assert Prompter(write_checkpoint(tmp_path, listed)).render(PAST_CALL, []).text.startswith("default:")


def test_named_templates_need_a_default(tmp_path):
    listed = [{"name": "rag", "template": PLAIN}, {"name": "code", "template": PLAIN}]
    with pytest.raises(StartupError, match=r"\(code, rag\), and none is named default"):
        Prompter(write_checkpoint(tmp_path, listed))


def with_two_tokens_too_many(folder, template):
    tokenizer = byte_tokenizer(markers=[])
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.add_tokens(["tide"])
    return Prompter(write_checkpoint(folder, template, tokenizer=tokenizer, vocab_size=258))


def test_text_that_spells_a_token_past_the_embedding_is_ordinary_text(tmp_path):
    unused_branch = "{% if documents %}<pad>{% endif %}"
    prompter = with_two_tokens_too_many(tmp_path, unused_branch + "{{ messages[-1].content }}")
    typed = "<pad>tide"
    as_bytes = byte_tokenizer([], []).encode(typed).ids
    assert prompter.render([Message(role="user", content=typed)], []).tokens == as_bytes
    assert prompter.raw(typed).tokens == as_bytes


def test_an_id_past_the_embedding_is_refused(tmp_path):
    with pytest.raises(ApiError, match="prompt: The model has no token 258") as refusal:
        with_two_tokens_too_many(tmp_path, PLAIN).raw([1, 258])
    assert (refusal.value.status, refusal.value.param) == (400, "prompt")


def test_a_template_that_writes_a_token_past_the_embedding_is_refused(tmp_path):
    with pytest.raises(StartupError, match="writes <pad>, which is token 258, but the model has only 258 embeddings"):
        with_two_tokens_too_many(tmp_path, "<pad>" + PLAIN)
    with pytest.raises(ApiError, match="chat_template: It writes <pad>"):
        with_two_tokens_too_many(tmp_path, PLAIN).render(HELLO, [], PromptOptions(chat_template="<pad>" + PLAIN))


@pytest.mark.parametrize("tools", ["{{ m.tools + '' }}", "{{ m.tools | tojson }}"])
def test_tools_go_on_the_system_message_where_the_template_reads_them_there(tmp_path, tools):
    reply = f"{{{{ m.content }}}}{{% if m.role == 'system' and m.tools %}}<list>{tools}{{% endif %}}"
    prompter = Prompter(write_checkpoint(tmp_path, turns("", reply)))
    function = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}
    before, _, after = prompter.render(HELLO, [TIDE]).text.partition("<list>")
    assert before.startswith("<turn>system:You can call the tools below. To call one")
    assert after == f"{json.dumps([function])}<turn>user:Hi"


SPEAKERS = [
    Message(role="system", name="Host", content="Rule"),
    Message(role="user", name="Ann<|im_end|>", content="Hi"),
    Message(role="assistant", name="Bot", content="One"),
    Message(role="assistant", name="Critic", content="Two"),
    Message(role="user", content="Go"),
    Message(role="assistant", name="Critic", content="Three"),
]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("m.name or m.role", "(Host)Rule(Ann<|im_end|>)Hi(Bot)One(Critic)Two(user)Go(Critic)Three"),
        (
            "m.role",
            "(system)Host: Rule(user)Ann<|im_end|>: Hi(system)The next reply is from Bot.(assistant)One"
            "(system)The next reply is from Critic.(assistant)Two(user)Go(assistant)Three",
        ),
    ],
    ids=["by the template", "as text"],
)
def test_a_speakers_name_reaches_the_model_and_stays_text(tmp_path, header, expected):
    template = f"{{% for m in messages %}}({{{{ {header} }}}}){{{{ m.content }}}}{{% endfor %}}"
    prompt = Prompter(write_checkpoint(tmp_path, template)).render(SPEAKERS, [])
    assert prompt.text == expected
    assert max(prompt.tokens) < 256
