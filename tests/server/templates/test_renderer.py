"""A request's history is rendered once, and its parts are those of a whole rendering."""

from dataclasses import replace

import httpx
import pytest

from tests.support.agent import ChatAgent
from tests.support.families import FAMILIES, TOOL
from tests.support.models import real_template
from tests.support.serving import scripted
from twinkv_common.history.conversation import Conversation, Message, ToolCall
from twinkv_common.tokens import common_prefix
from twinkv_server.templates.renderer import RequestRenderer
from twinkv_server.templates.template import ChatTemplate

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MESSAGES = (
    Message("system", "Go on, and be brief."),
    Message("user", "Go on"),
    Message("assistant", "", "Hmm.", calls=(ToolCall("a", "read", '{"path": "a"}'),)),
    Message("tool", 'A "quoted"\nresult.', call_id="a"),
    Message("assistant", "Read.", "Hmm."),
    Message("user", "\n<system-reminder>Plan.</system-reminder> The task."),
    Message("assistant", "", calls=(ToolCall("b", "read", '{"path": "b"}'),)),
    Message("tool", "Another result.", call_id="b"),
    Message("assistant", "Done."),
    Message("user", "Go on"),
)
CONVERSATION = Conversation(MESSAGES, (TOOL,))


@pytest.fixture(params=FAMILIES)
def template(request, smollm2):
    return ChatTemplate(real_template(request.param).read_text(), smollm2.tokenizer, SPECIAL)


def around(template, index, message):
    """The whole rendering before and after a message's text, where that message is put in."""
    messages = (*MESSAGES[:index], replace(message, text="HERE"), *MESSAGES[index + 1 :])
    return template.text(replace(CONVERSATION, messages=messages)).split("HERE")


@pytest.mark.parametrize("after", [2, 4, 6, 8])
def test_a_tail_is_that_of_the_whole_history(template, after):
    _, tail = around(template, after, Message("assistant", ""))
    assert RequestRenderer(template).render(CONVERSATION, after) == template.tokenizer.encode(tail)


def test_a_template_that_numbers_the_messages_has_its_numbers_in_a_tail(smollm2):
    source = "{% for m in messages %}[{{ loop.index }}] {{ m.content }}.{% endfor %}"
    template = ChatTemplate(source, smollm2.tokenizer, SPECIAL)
    tail = RequestRenderer(template).render(Conversation(MESSAGES), after=8)
    assert tail == smollm2.tokenizer.encode(".[10] Go on.")


@pytest.mark.parametrize("index", [1, 3, 5, 7, 9])
def test_a_mark_falls_just_before_its_message(template, index):
    renderer = RequestRenderer(template)
    prompt = renderer.render(CONVERSATION)
    edited = template.tokenizer.encode("HERE".join(around(template, index, MESSAGES[index])))
    fork = common_prefix(edited, prompt)
    mark = common_prefix(renderer.render_before(CONVERSATION, index, None), prompt)
    assert fork - 3 <= mark <= fork


@pytest.mark.parametrize("history", ["live", "exact"])
def test_a_warm_turn_renders_the_history_once(tmp_path, history, monkeypatch):
    model = FAMILIES["qwen3_5_think"].model(tmp_path)
    with scripted("--history", history, model=model) as server:
        monkeypatch.setattr(server.service, "anticipate", lambda turn: None)
        template = server.service.model.template
        text = template.text
        rendered = []

        def counted(conversation):
            rendered.append(len(conversation.messages))
            return text(conversation)

        monkeypatch.setattr(template, "text", counted)
        agent = ChatAgent()
        agent.make_up_history(tokens=8000)
        for _ in range(2):
            for reply in agent.task(rounds=2):
                rendered.clear()
                server.say(reply)
                agent.take(httpx.post(server.url + agent.path, json=agent.body()).json())
                assert sum(rendered) < 2 * agent.rounds + 25
