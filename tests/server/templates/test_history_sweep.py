"""Every template that trl or twinkv ships takes any history, and loses or repeats none of it."""

import re
from itertools import product

import pytest

from tests.support.fake_engine import fake_limits
from tests.support.models import real_template
from twinkv_common.errors import StartupError
from twinkv_common.history.conversation import Conversation, Message, ToolCall
from twinkv_common.history.notes import with_note
from twinkv_common.history.planner import Planner
from twinkv_common.history.report import Outcome
from twinkv_common.history.turn import Reply, Turn
from twinkv_server.templates.renderer import RequestRenderer
from twinkv_server.templates.repair import pair_results
from twinkv_server.templates.source import BUNDLED
from twinkv_server.templates.template import ChatTemplate

# These are of vision models, and take a message's content only as a list of parts.
OF_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
PUBLISHED = {
    path.stem: path.read_text()
    for path in sorted(real_template("qwen3").parent.glob("*.jinja"))
    if not path.stem.endswith("_training")
}
# Like Mistral's own, it counts only users' messages and answers. Like the older of those, it puts
# the tools and the system text at the last user message.
LIKE_MISTRAL = """\
{%- set count = namespace(turns=0) %}
{%- set last_user = messages | selectattr("role", "eq", "user") | list | last %}
{%- for m in messages if m.role != "system" or m is not sameas messages[0] %}
  {%- if m.role != "tool" and not m.tool_calls %}
    {%- if m.role != ["user", "assistant"][count.turns % 2] %}{{ raise_exception("") }}{% endif %}
    {%- set count.turns = count.turns + 1 %}
  {%- endif %}
  {%- if m is sameas last_user %}
    {%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
    {%- if messages[0].role == "system" %}{{ messages[0].content }}{% endif %}
  {%- endif %}
  {%- if m.role == "user" %}[INST]{{ m.content }}[/INST]
  {%- elif m.role == "tool" %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
  {%- else %}{{ m.content }}
    {%- for call in m.tool_calls or [] -%}
      [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
    {%- endfor %}</s>
  {%- endif %}
{%- endfor %}"""
NEEDS_REASONING = """\
{%- for m in messages %}
  {%- if m.role == "assistant" %}{{ m.reasoning_content + "|" }}{% endif %}{{ m.content }}</s>
{%- endfor %}"""
OURS = {path.stem: path.read_text("utf-8") for path in BUNDLED.glob("*.jinja")}
SOURCES = PUBLISHED | OURS | {"like-mistral": LIKE_MISTRAL, "needs-reasoning": NEEDS_REASONING}
TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "TOOL_TEXT",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
    },
}
# A letter for each message: system, user, assistant, a call, two calls, a tool's result, and a
# reply that ended while it was reasoning.
HISTORIES = [
    "ssuu",  # Codex's first request
    "u",
    "s",
    "au",
    "suaau",
    "suausu",
    "suasu",
    "sua",
    "suct",
    "suctu",
    "sucts",
    "suctctau",
    "suCtt",
    "suCttuau",
    "suCtau",
    "sucu",
    "suact",
    "sutu",
    "ct",
    "suru",
    "suctru",
    "succu",
]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def history(letters):
    """Each text, and each call's argument, is a mark of its own."""
    messages, unanswered = [], []
    for index, letter in enumerate(letters):
        if letter in "cC":
            unanswered = [f"MARK{index:02}{n}" for n in range(1 + (letter == "C"))]
            calls = tuple(ToolCall(mark, "read", f'{{"path": "{mark}"}}') for mark in unanswered)
            messages.append(Message("assistant", "", calls=calls))
        elif letter == "r":
            messages.append(Message("assistant", "", reasoning="Hm"))
        else:
            call_id = unanswered.pop(0) if letter == "t" and unanswered else ""
            messages.append(Message(ROLES[letter], f"MARK{index:02}0", call_id=call_id))
    return pair_results(messages)


def marks(text):
    return re.findall(r"MARK\d{3}", text)


def marks_sent(messages):
    return marks("".join(m.text + "".join(call.arguments for call in m.calls) for m in messages))


def load(name, model):
    return ChatTemplate(SOURCES[name], model.tokenizer, {"bos_token": "<s>", "eos_token": "</s>"})


def case(name):
    """A template's revisions differ little from it, so they wait for the slow tests."""
    if re.search(r"_v\d+$", name):
        return pytest.param(name, marks=pytest.mark.slow)
    return name


@pytest.fixture(params=[case(name) for name in SOURCES if name not in OF_PARTS], scope="module")
def template(request, smollm2):
    return load(request.param, smollm2)


@pytest.mark.parametrize("name", sorted(OF_PARTS))
def test_a_template_that_would_lose_all_text_is_refused(name, smollm2):
    with pytest.raises(StartupError, match="leaves the messages out"):
        load(name, smollm2)


def test_any_history_renders_whole(template):
    for letters, tools in product(HISTORIES, [(TOOL,), ()]):
        messages = history(letters)
        text = template.text(Conversation(messages, tools))
        assert sorted(marks(text)) == marks_sent(messages), letters
        assert text.count("TOOL_TEXT") == len(tools), letters


def test_text_after_a_result_joins_it_where_roles_must_alternate(smollm2):
    text = load("like-mistral", smollm2).text(Conversation(history("uuctu")))
    assert text.startswith("[INST]MARK000\n\nMARK010[/INST]")
    assert text.endswith("[TOOL_RESULTS]MARK030\n\nMARK040[/TOOL_RESULTS]")


@pytest.mark.parametrize("letters", ["suau", "suct", "suctu"])
def test_a_note_reaches_the_model_before_the_new_turn(template, letters):
    noted = with_note(Conversation(history(letters), (TOOL,)), "NOTE")
    tokens = RequestRenderer(template).render(noted, after=2)
    before, _, after = b"".join(map(template.tokenizer.piece, tokens)).decode().partition("NOTE")
    assert after and len(marks(after)) == letters.count("u") - 1
    assert len(marks(before)) == letters.count("t")


@pytest.mark.parametrize("letters", ["ssuuauauau", "suctctauctuau", "suCttsausu"])
def test_a_continued_context_holds_the_tools_and_each_message_once(template, letters):
    tokenizer = template.tokenizer
    planner = Planner(fake_limits(False, ctx=9000), "live")
    messages = history(letters)
    outcome = Outcome(cached=0, restored=0, recomputed=0, sampled=1, drafted=0, accepted=0, epoch=0)
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    for end in [*replies, len(messages)]:
        plan = planner.plan_chat(Conversation(messages[:end], (TOOL,)), RequestRenderer(template))
        text = b"".join(map(tokenizer.piece, plan.prompt.tokens)).decode()
        assert sorted(marks(text)) == marks_sent(messages[:end]), text
        assert text.count("TOOL_TEXT") == 1
        assert plan.record or end == replies[0], plan.reason
        if end < len(messages):
            tokens = tokenizer.encode(" ".join(marks_sent([messages[end]])))
            Turn(planner, plan).finish(Reply(messages[end], tokens, len(tokens)), outcome)
