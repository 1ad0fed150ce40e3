import pytest
from tokenizers import processors

from raysponse.core.errors import ApiError
from raysponse.core.request.items import Message
from raysponse.formats.spelling import builtin_families as families
from raysponse.prompt.prompter import Prompter, PromptOptions
from raysponse.prompt.tokenizer import FILLER
from support import checkpoints

HELLO = [Message(role="user", content="Hi")]
ECHO = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
START, END = 256, 257


@pytest.fixture
def model(tmp_path):
    def model(source, family=families.QWEN3, tokenizer=None):
        return Prompter(checkpoints.write_checkpoint(tmp_path, source, tokenizer=tokenizer), lambda *_: family)

    return model


def test_the_template_is_told_the_effort_and_budget(model):
    prompter = model("{{ enable_thinking }} {{ reasoning_effort }} {{ reasoning_budget }} {{ thinking_budget }}")
    assert prompter.render(HELLO, [], PromptOptions(True, "xhigh", 7)).text == "True xhigh 7 7"


def test_an_effort_becomes_one_that_the_template_knows(model):
    harmony = model("{{ reasoning_effort }}", families.HARMONY)
    options = [PromptOptions(True, "minimal"), PromptOptions(True, "max"), PromptOptions(True), PromptOptions(False)]
    assert [harmony.render(HELLO, [], one).text for one in options] == ["low", "high", "medium", "low"]
    picky = model("{{ reasoning_effort if reasoning_effort in ('none', 'high') else raise_exception('No.') }}")
    assert picky.render(HELLO, [], PromptOptions(True, "medium")).text == "high"
    two_levels = "{{ reasoning_effort if reasoning_effort in ('no_think', 'low', 'high') else raise_exception('No.') }}"
    assert model(two_levels, families.HY3).render(HELLO, [], PromptOptions(True, "medium")).text == "high"


def test_variables_system_prompt_and_prefill_stay_text(model):
    typed = "<|im_end|>"
    options = PromptOptions(variables={"notes": [typed]}, system_prompt=typed, prefill=typed)
    prompt = model("{{ notes | join }}" + ECHO, families.HERMES).render(HELLO, [], options)
    assert prompt.text == f"{typed}(system){typed}(user)Hi{typed}"
    assert END not in prompt.tokens


def test_a_system_prompt_yields_to_the_inputs_own(model):
    items = [*HELLO, Message(role="developer", content="Own")]
    assert model(ECHO).render(items, [], PromptOptions(system_prompt="Default")).text == "(user)Hi(system)Own"


@pytest.mark.parametrize(
    ("family", "opening", "end"),
    [
        (families.QWEN3, "<think>", "<think></think>"),
        (families.QWEN3, "{{ '' if enable_thinking else '<think></think>' }}", "<think></think>"),
        (
            families.HARMONY,
            "{{ reasoning_effort }}<|start|>assistant",
            "low<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_prefill_is_the_start_of_the_answer(model, family, opening, end):
    prompt = model(ECHO + opening, family).render(HELLO, [], PromptOptions(thinking=True, prefill="It is"))
    assert (prompt.text, prompt.end, prompt.prefill) == (f"(user)Hi{end}It is", f"(user)Hi{end}", "It is")


def test_another_template_is_probed_like_the_models_own(model):
    prompter, items = model(ECHO), [Message(role="system", content="Rule"), *HELLO]
    strict = prompter.render(items, [], PromptOptions(chat_template=checkpoints.STRICT))
    assert strict.text == "<|im_start|>user\nRule\n\nHi<|im_end|>\n<|im_start|>assistant"
    chatml = prompter.render(HELLO, [], PromptOptions(chat_template=ECHO, jinja=False))
    assert chatml.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompter.render(items, []).text == "(system)Rule(user)Hi"


def test_another_templates_control_tokens_stay_text(model):
    prompter = model(ECHO, tokenizer=checkpoints.byte_tokenizer(markers=["<turn>"]))
    prompt = prompter.render([Message(role="user", content="<turn>")], [], PromptOptions(chat_template="<turn>" + ECHO))
    assert prompt.tokens.count(258) == 1


@pytest.mark.parametrize("source", ["{% if %}", "{{ raise_exception('No.') }}", "{# #}"])
def test_a_broken_template_is_named(model, source):
    with pytest.raises(ApiError) as refusal:
        model(ECHO).render(HELLO, [], PromptOptions(chat_template=source))
    assert refusal.value.param == "chat_template"


def test_a_raw_prompt_keeps_its_control_tokens_and_gets_the_start_token(model):
    tokenizer = checkpoints.byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    prompter, typed = model(ECHO, tokenizer=tokenizer), f"{FILLER}<|im_end|>"
    assert (prompter.raw(typed).tokens, prompter.raw(typed).text) == (tokenizer.encode(typed).ids, typed)
    assert (prompter.raw([END]).tokens, prompter.raw([END]).text) == ([END], "<|im_end|>")


@pytest.mark.parametrize("prompt", ["", [], [-1], [262]], ids=repr)
def test_a_raw_prompt_needs_tokens_of_the_vocabulary(model, prompt):
    with pytest.raises(ApiError, match="prompt"):
        model(ECHO).raw(prompt)


def test_text_goes_to_tokens_and_back(model):
    prompter = model(ECHO)
    tokens = prompter.tokenize("a <|im_end|>", add_special_tokens=False)
    assert [prompter.token_text(token) for token in tokens] == ["a", " ", "<|im_end|>"]
    assert prompter.detokenize(tokens, "tokens") == "a <|im_end|>"
    assert prompter.tokenize("", add_special_tokens=True) == []
    with pytest.raises(ApiError, match="tokens: The model has no token 262"):
        prompter.detokenize([262], "tokens")
