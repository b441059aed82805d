"""How far `--quantize` moves a model from bfloat16: `python -m bench.quantization`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.models import RAW, SMOLLM2, feed, load_engine
from twinkv_common.cache import tree
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model

_TEXTS = Path(__file__).parent.parent / "LICENSE", Path(tree.__file__)


def logprobs(engine: Any, texts: list[list[int]]) -> Any:
    rows = []
    for tokens in texts:
        engine.start(0, engine.open(None, 0, len(tokens)), None, RAW, tokens, [])
        rows += [np.array(feed(engine, 0, [token])) for token in tokens]
    logits = np.stack(rows)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    parser.add_argument("--tokens", type=int, default=200, help="of each text")
    flags = parser.parse_args()
    encode = Model.load(ModelFiles.find(flags.model)).tokenizer.encode
    texts = [encode(path.read_text())[: flags.tokens] for path in _TEXTS]
    reference, *packed = (
        logprobs(load_engine(flags.backend, flags.model, "bfloat16", bits=bits)[0], texts)
        for bits in (None, 8, 4)
    )
    for bits, ours in zip((8, 4), packed, strict=True):
        divergence = (np.exp(reference) * (reference - ours)).sum(-1)
        same = (reference.argmax(-1) == ours.argmax(-1)).mean()
        print(
            f"{bits}-bit, {len(ours)} positions: KL divergence {divergence.mean():.4f} nats,"
            f" 99th percentile {np.quantile(divergence, 0.99):.3f}; same best token {same:.1%}"
        )


if __name__ == "__main__":
    main()
