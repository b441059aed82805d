"""DeepSeek V4's control tokens, of which its tokenizer marks only two as special."""

from functools import partial

from tests.support.families import DSML, deepseek, dsml

BOS, EOS = deepseek("begin▁of▁sentence"), deepseek("end▁of▁sentence")
USER, ASSISTANT = deepseek("User"), deepseek("Assistant")
SPECIAL = (EOS, BOS)
MARKUP = (USER, ASSISTANT, "<think>", "</think>", DSML)

calls_text = partial(dsml, tag=DSML, outer="tool_calls")
