"""Tool calls written in each dialect, and a parser run over them."""

import json
from functools import partial

from tests.support import families
from tests.support.families import DSML, SCHEMA
from twinkv_server.replies import dialects
from twinkv_server.replies.blocks import Blocks
from twinkv_server.replies.parser import ReplyParser, Syntax

DIALECTS = {
    "hermes": (dialects.Hermes(), families.hermes),
    "xml": (dialects.Xml(), families.xml),
    "llama": (dialects.Llama(), families.llama),
    "mistral": (dialects.Mistral(), families.mistral),
    "mistral-list": (dialects.Mistral(), families.mistral_list),
    "dsml-4.1": (dialects.Dsml(" ", "calls"), families.dsml),
    "dsml-3.2": (
        dialects.Dsml("", "function_calls"),
        partial(families.dsml, tag=DSML, outer="function_calls"),
    ),
}


def syntax(name, **more):
    return Syntax(
        ("<think>", "</think>"), dialect=DIALECTS[name][0], tools={"read": SCHEMA}, **more
    )


def written(name, *arguments):
    return DIALECTS[name][1]([("read", one) for one in arguments])


def parse(syntax, pieces, cut=False):
    parser, blocks = ReplyParser(syntax), Blocks()
    for event in [event for piece in pieces for event in parser.feed(piece)] + parser.end(cut):
        blocks.add(event)
    return [
        ("call", json.loads(b.text))
        if b.whole
        else (b.kind if b.kind != "call" else "broken" if b.broken else "cut", b.text)
        for b in blocks
    ]
