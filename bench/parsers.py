"""Whether a parser's time is linear in an argument's size: `python -m bench.parsers`."""

import sys
import time

from tests.support.dialects import DIALECTS, parse, syntax, written

_LINE = '    if count < limit: print("</b>", [total])\n'


def seconds(name: str, size: int) -> float:
    text = written(name, {"path": _LINE * (size // len(_LINE))})
    pieces = [text[at : at + 4] for at in range(0, len(text), 4)]  # about a token each
    began = time.process_time()
    [(kind, _)] = parse(syntax(name), pieces)
    assert kind == "call"
    return time.process_time() - began


def main() -> None:
    worst = 0.0
    for name in DIALECTS:
        small, large = seconds(name, 2**17), seconds(name, 2**20)
        print(f"{name}: 1 MiB takes {large:.1f} s, {large / small:.1f} times an eighth of it")
        worst = max(worst, large / small)
    sys.exit(0 if worst < 16 else "a parser is not linear")


if __name__ == "__main__":
    main()
