"""Chat templates in the files that people pass to `--chat-template`."""

import json
import os

import pytest

from tests.support.serving import scripted, user
from twinkv_common.errors import StartupError
from twinkv_server.templates.jinja import compile_template
from twinkv_server.templates.source import read_template

TEMPLATE = '{% for m in messages %}\n"é": {{ m.content }}\n{% endfor %}\n'
NAMED = [{"name": "rag", "template": "{{ other }}"}, {"name": "default", "template": TEMPLATE}]


def test_the_model_sees_none_of_the_json_around_a_template(tmp_path):
    path = tmp_path / "chat_template.json"
    path.write_text(
        json.dumps({"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"})
    )
    with scripted("--chat-template", path) as server:
        server.chat(user("Hi"))
        assert server.context() == "Hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "document",
    [
        {"chat_template": TEMPLATE},
        {"bos_token": "<s>", "chat_template": NAMED},
        {"chat_template": {"rag": "{{ other }}", "default": TEMPLATE}},
        {"chat_template": [{"name": "mine", "template": TEMPLATE}]},
        NAMED,
        TEMPLATE,  # as `jq .chat_template` writes it
    ],
)
def test_each_json_form_gives_the_same_text(tmp_path, document, encoding):
    path = tmp_path / "any name"
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_template(path) == TEMPLATE


@pytest.mark.parametrize(
    "text",
    [
        TEMPLATE,
        f" {TEMPLATE}\r\n\r\n",
        '{"messages": {{ messages | tojson }}}',
        '{# from "chat_template": in the config #}' + TEMPLATE,
    ],
)
def test_jinja_is_read_as_it_is_since_saved_states_are_bound_to_it(tmp_path, text):
    path = tmp_path / "misnamed.json"
    path.write_bytes(text.encode())
    assert read_template(path) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ('// mine\n{"chat_template": "{{ messages }}"}', "not valid JSON"),
        ('{"chat_template": "{{ messages }}\n"}', "not valid JSON"),
        ("{'chat_template': '{{ messages }}'}", "not valid JSON"),
        ('"chat_template": "{{ messages }}",', "not valid JSON"),
        ('[{"name": "default", "template": "{{ messages }}"}', "not valid JSON"),
        ('{"bos_token": "<s>"}', 'no "chat_template"'),
        ('{"template": "{{ messages }}"}', 'no "chat_template"'),
        ('{"chat_template": [7, {"name": []}]}', 'no "chat_template"'),
        ('{"chat_template": {"a": "", "b": ""}}', 'name the one to use "default"'),
    ],
)
def test_a_template_in_any_other_wrapping_is_refused(tmp_path, text, cause):
    path = tmp_path / "chat_template.json"
    path.write_text(text)
    with pytest.raises(StartupError, match=cause):
        read_template(path)


def test_a_template_in_a_markdown_fence_is_run_as_written_with_a_warning(tmp_path, caplog):
    path = tmp_path / "own.jinja"
    text = f"```jinja\n{TEMPLATE}```\n"
    path.write_text(text)
    assert read_template(path) == text
    assert "is in a Markdown fence" in caplog.text


@pytest.mark.parametrize("tag", ["%}", "-%}"])
@pytest.mark.parametrize("ending", ["", "\n", "\r", "\r\n\r\n", "\n\n\n", " \n", "\n   "])
def test_blank_space_at_the_end_is_warned_of_if_prompts_would_have_it(
    tmp_path, caplog, tag, ending
):
    path = tmp_path / "own.jinja"
    path.write_bytes(("{% if true %}{% endif " + tag + ending).encode())
    stray = compile_template(read_template(path)).render()
    assert ("ends in blank space" in caplog.text) == bool(stray)


@pytest.mark.parametrize(
    "text",
    [
        "{% if true %} \n{{ 1 }}{% endif %}",
        "{% if true %}\r\n{# why #}\t\r\n{{ 1 }}{% endif %}",
        "{% if true %} \n{{- 1 }}{% endif %}",
        "{% if true -%} \n{{ 1 }}{% endif %}",
        "{% if true %}\n{{ '%} \n' | length }}{% endif %}",
    ],
)
def test_spaces_after_a_tag_are_warned_of_if_prompts_would_have_them(tmp_path, caplog, text):
    path = tmp_path / "own.jinja"
    path.write_bytes(text.encode())
    prompt = compile_template(read_template(path)).render()
    assert ("has spaces after its last tag" in caplog.text) == (not prompt.isdigit())


def test_a_template_from_a_pipe_binds_saved_states_as_its_file_does(cache, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text(TEMPLATE)
    read_end, write_end = os.pipe()
    os.write(write_end, TEMPLATE.encode())
    os.close(write_end)
    for source in (path, f"/dev/fd/{read_end}"):
        with scripted("--chat-template", source, "--disk-cache", "1GiB") as server:
            server.chat(user("Hi " * 300))
    os.close(read_end)
    assert len([path for path in (cache / "states").iterdir() if path.is_dir()]) == 1
