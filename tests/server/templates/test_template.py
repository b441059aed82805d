"""Published templates, against transformers' rendering of them."""

from unittest.mock import Mock

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.models import real_template
from twinkv_common.errors import StartupError
from twinkv_common.history.conversation import Conversation, Message, ToolCall
from twinkv_server.templates import inputs
from twinkv_server.templates.renderer import RequestRenderer
from twinkv_server.templates.template import ChatTemplate

NAMES = [
    "qwen3",
    "qwen3_5_think",
    "qwen3_5_nothink",
    "qwen3_6",
    "qwen3_8",
    "qwen3_coder",
    "llama3_1",
    "llama3_2",
]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "Lit <é>",
        "parameters": {"type": "object", "properties": {}},
    },
}


@pytest.fixture(params=NAMES)
def source(request):
    return real_template(request.param).read_text()


def rendered(model, source, *messages, after=None, tools=()):
    template = ChatTemplate(source, model.tokenizer, SPECIAL)
    tokens = RequestRenderer(template).render(Conversation(messages, tools), after)
    return b"".join(map(model.tokenizer.piece, tokens)).decode()


def test_the_prompt_is_what_transformers_renders(smollm2, source):
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "read", "arguments": {"b": 1, "a": "é"}},
    }
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "42", "tool_call_id": "c"},
    ]
    [theirs], _ = render_jinja_template(
        [plain], [TOOL], chat_template=source, add_generation_prompt=True, **SPECIAL
    )
    messages = [Message(m["role"], m["content"], call_id=m.get("tool_call_id", "")) for m in plain]
    messages[2] = Message("assistant", "", calls=(ToolCall("c", "read", '{"b":1,"a":"\\u00e9"}'),))
    assert rendered(smollm2, source, *messages, tools=(TOOL,)) == theirs


def test_half_an_emoji_in_arguments_is_repaired(smollm2, source):
    call = Message("assistant", "", calls=(ToolCall("c", "read", r'{"a": "cut \ud83d"}'),))
    assert "cut \ufffd" in rendered(smollm2, source, Message("user", "Hi"), call)


def test_a_tail_is_what_follows_the_reply(smollm2, source):
    messages = [Message("user", "One"), Message("assistant", "REPLY"), Message("user", "Two")]
    whole = rendered(smollm2, source, *messages)
    assert rendered(smollm2, source, *messages, after=1) == whole.split("REPLY")[1]


def test_every_system_message_reaches_the_model_in_its_place(smollm2, source):
    roles = ["system", "system", "user", "assistant", "system", "user"]
    text = rendered(smollm2, source, *(Message(role, f"[{n}]") for n, role in enumerate(roles)))
    places = [text.index(f"[{n}]") for n in range(len(roles))]
    assert places == sorted(places)


def test_a_resent_history_is_converted_once_and_renders_the_same(smollm2, source, monkeypatch):
    def conversation():
        calls = (ToolCall("a", "read", '{"path": "a"}'), ToolCall("b", "read", "{}"))
        messages = (
            Message("user", "Read both."),
            Message("assistant", "Reading.", calls=calls),
            Message("tool", "First.", call_id="a"),
            Message("system", "Hurry."),
        )
        return Conversation(messages, tools=(TOOL,))

    template = ChatTemplate(source, smollm2.tokenizer, SPECIAL)
    escape = Mock(wraps=smollm2.tokenizer.escape)
    monkeypatch.setattr(smollm2.tokenizer, "escape", escape)
    assert template.text(conversation()) == template.text(conversation())
    assert [call.args[0] for call in escape.call_args_list].count("Reading.") == 1


def test_a_message_too_long_to_cache_still_renders(smollm2, monkeypatch):
    monkeypatch.setattr(inputs, "_CACHED_BYTES", 500)
    text = "word " * 200
    assert rendered(smollm2, "{{ messages[0].content }}", Message("user", text)) == text


@pytest.mark.parametrize("broken", ["{% for %}", "no messages", "{{ messages.append(1) }}"])
def test_a_broken_template_stops_start_up(smollm2, broken):
    with pytest.raises(StartupError, match="--chat-template"):
        ChatTemplate(broken, smollm2.tokenizer, {})
