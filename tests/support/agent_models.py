"""The golden models of the families that agents run, widened to chat under their own templates."""

import json
import shutil
from typing import NamedTuple

import mlx.core as mx
import tokenizers

from tests.support import deepseek_v4
from tests.support.families import MISTRAL, QWEN_MARKUP
from tests.support.models import FIXTURES, HYBRID, real_template

FIRST_WORD = 300  # Below it are the tiny hybrid's control and byte tokens.
FIRST_ADDED = 832
VOCAB = 864
_BY_TOKEN = ("embed_tokens.weight", "head.weight", "tid2eid")
_HARMONY = "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>"
_GEMMA = (
    '<eos> <bos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>'
    " <|tool_response> <tool_response|> <|tool> <tool|> <|think|>"
)


class AgentModel(NamedTuple):
    template: str | None  # in trl's wheel
    special: tuple  # The first ends a turn.
    markup: tuple = ()


AGENT_MODELS = {
    "deepseek_v4": AgentModel(None, deepseek_v4.SPECIAL, deepseek_v4.MARKUP),
    "gpt_oss": AgentModel("gptoss", tuple(_HARMONY.split())),
    "gemma4_moe": AgentModel("gemma4", tuple(_GEMMA.split())),
    "qwen3_next": AgentModel("qwen3_coder_next", ("<|im_end|>",), QWEN_MARKUP),
    # trl lacks Ministral 3's own template. This one has the same control tokens.
    "ministral3": AgentModel("mistral_medium_3_5", tuple(MISTRAL.split())),
}


def agent_model(folder, name):
    """Its tokenizer is the tiny hybrid's, with the family's control tokens."""
    model = AGENT_MODELS[name]
    shutil.copytree(FIXTURES / "golden" / name, folder)
    mx.random.seed(0)
    for path in sorted(folder.glob("*.safetensors")):
        tensors = mx.load(str(path))
        for key in sorted(key for key in tensors if key.endswith(_BY_TOKEN)):
            tensors[key] = _widened(tensors[key])
        mx.eval(tensors)  # before their file is replaced
        mx.save_safetensors(str(path), tensors)
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": VOCAB, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.Tokenizer.from_file(str(HYBRID / "tokenizer.json"))
    tokenizer.add_special_tokens(list(model.special))
    tokenizer.add_tokens(list(model.markup))
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|endoftext|>", "eos_token": model.special[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    if model.template:
        shutil.copy(real_template(model.template), folder / "chat_template.jinja")
    return folder


def _widened(table):
    """A row for each token, like those that it has."""
    if mx.issubdtype(table.dtype, mx.integer):
        return table[mx.random.randint(0, len(table), (VOCAB,))]
    spread = table.astype(mx.float32).std()
    return (spread * mx.random.normal((VOCAB, table.shape[1]))).astype(table.dtype)
