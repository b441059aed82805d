"""How a family's weight files name and arrange the weights that its layers declare."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")

# The names that Hugging Face and mlx-lm give to experts, which the layers declare as `switch_mlp`.
_EXPERT_RENAMES = (
    (r"\.experts\.(\d+)\.(\w+)\.", r".switch_mlp.\2.\1."),
    (r"\.experts\.(gate_up_proj|down_proj)(_scale|_scale_inv)?$", r".switch_mlp.\1.weight\2"),
    (r"\.experts\.(gate_up_proj|down_proj)_blocks$", r".switch_mlp.\1.weight"),
    (r"\.experts\.(gate_up_proj|down_proj)_(bias|scales)$", r".switch_mlp.\1.\2"),
    (r"\.experts\.(switch_glu\.|switch_mlp\.)?(?=\w+_proj\.)", ".switch_mlp."),
)


def plain_name(stored: str) -> str:
    """A tensor's name, less the prefix that each kind of weight file gives the text model."""
    return _PREFIX.sub("", stored)


class Run(NamedTuple):
    """Neighbouring outputs of a fused linear layer that belong to one declared layer."""

    member: str  # the last word of that layer's name
    outputs: int | None = None  # None for all that it has


@dataclass(frozen=True)
class Fused:
    """A stored linear layer that has the outputs of several that are declared beside it.

    Its outputs are the `runs`, repeated as often as the members' sizes ask. A member takes all the
    repeats of its first run, then all those of its second, and so on.
    """

    module: str  # the last word of its name
    runs: tuple[Run, ...]

    def outputs_of(self, member: str, count: int) -> tuple[list[int], int]:
        """Where the `count` outputs of a member are, and how many the fused layer has in all."""
        own = []
        period = 0
        for run in self.runs:
            length = run.outputs or count
            if run.member == member:
                own.append(range(period, period + length))
            period += length
        total = count // sum(map(len, own)) * period
        starts = range(0, total, period)
        return [start + offset for run in own for start in starts for offset in run], total


_GATE_THEN_UP = Fused("gate_up_proj", (Run("gate_proj"), Run("up_proj")))


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is peculiar to one family's files. Files under the declared names load as well.

    Patterns are regular expressions, which are searched for. No family needs to list the text
    model's prefix, or the usual ways to store experts.
    """

    # Pairs of a pattern and its replacement. They apply in order, to a name without the prefix.
    renames: tuple[tuple[str, str], ...] = ()
    fused: tuple[Fused, ...] = ()
    # Patterns in the files' own names, of matrices that are stored as `[..., inputs, outputs]`.
    transposed: tuple[str, ...] = ()
    # Patterns in declared names, of matrices that files may hold as `[groups, outputs, inputs]`.
    grouped: tuple[str, ...] = ()
    # Patterns in declared names, of matrices that `--quantize` and the makers leave unpacked.
    unpacked: tuple[str, ...] = ()
    head_matrix: str = "mtp.fc.weight"  # files that have this declared weight have an MTP head
    packed_head: bool = False  # whether packed releases pack that head as they do the layers

    def declared_name(self, stored: str) -> str:
        """One expert's tensor keeps its number, as in `switch_mlp.up_proj.7.weight`."""
        name = plain_name(stored)
        for pattern, replacement in _compiled(self.renames):
            name = pattern.sub(replacement, name)
        return name

    def holders(self, name: str) -> list[str]:
        """The names under which files may hold a declared tensor."""
        return [name, *(fused_name for fused_name, _ in self.fusions(name))]

    def fusions(self, name: str) -> Iterator[tuple[str, Fused]]:
        """The names of the fused tensors that may hold a declared one, each with its rule."""
        *parent, member, part = ["", *name.split(".")]
        for fused in (*self.fused, _GATE_THEN_UP):
            if any(run.member == member for run in fused.runs):
                yield ".".join([*parent[1:], fused.module, part]), fused


USUAL_LAYOUT = Layout()


@cache
def _compiled(renames: tuple[tuple[str, str], ...]) -> list[tuple[re.Pattern[str], str]]:
    """A layout cannot keep these itself, as only plain data may pass between MLX's ranks."""
    return [(re.compile(old), new) for old, new in (*renames, *_EXPERT_RENAMES)]


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
