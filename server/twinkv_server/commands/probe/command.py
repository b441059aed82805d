"""The flags of `twinkv probe`, and its output."""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ...flags import checks
from ...flags.options import choice, flag
from ...flags.parsing import command
from ...flags.serving import MODEL_FLAGS, MODEL_HELP
from ...paths import cache_dir
from ...runtime.backends import select_backend
from ...settings import Settings
from .matrix import Probe, table

_EXIT_STATUSES = {"passed": 0, "failed": 1, "void": 3, "inconclusive": 4}


@command(
    *MODEL_FLAGS,
    choice(
        "--speculate", ["ngram", "mtp"], "in cells A1 and A2", default="ngram", has_variable=False
    ),
    flag(
        "--ctx", checks.token_count(64, 2**24), "the context to cross (default: that of the texts)"
    ),
    flag("--branches", checks.integer(1, 5), "how often each marker is asked about", default="5"),
    flag(
        "--texts",
        checks.path,
        "a JSON file (default: the model's probe.json, else built in)",
        metavar="FILE",
    ),
    click.Option(["--json", "as_json"], is_flag=True, help="print JSON in place of the table"),
    epilog=MODEL_HELP,
)
def probe(branches: int, texts: Path | None, as_json: bool, **flags: Any) -> None:
    """Check on a model that shift and speculation are sound."""
    logging.getLogger("twinkv").setLevel(logging.WARNING)
    settings = Settings(**flags)
    backend = select_backend(settings.backend, cache_dir())
    result = Probe(settings, backend, branches=branches, texts=texts).run()
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        print(table(result))
    sys.exit(_EXIT_STATUSES[result.verdict])
