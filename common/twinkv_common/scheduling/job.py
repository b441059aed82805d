"""A request as the scheduler sees it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from ..cache.tree import Mark, Match, Slide
from ..engine import Sample, Sampling

IDLE_JOBS = 16  # the most that wait; older ones are dropped
SLID = "\0"  # begins the name of a space whose states are approximate


class Finish(Enum):
    END_OF_TURN = auto()  # the last token sampled is a stop token
    STOPPED = auto()  # by the listener
    LENGTH = auto()
    CANCELLED = auto()
    FAILED = auto()


@dataclass
class Prompt:
    tokens: list[int]
    marks: dict[int, Mark] = field(default_factory=dict)  # where to checkpoint
    lasting: bool = True  # False for a short one-off, whose state goes first
    space: str = ""  # the tree that holds its states: a tenant's, or one slid conversation's
    slide: Slide | None = None  # old KV to start from
    slide_failed: bool = False

    @property
    def slid(self) -> bool:
        return self.space.startswith(SLID)


class Listener:
    """Is told how a job goes. This one wants nothing, which suits idle work."""

    def prefilled(self, done: int, total: int) -> None:
        pass

    def masks(self, draft: Sequence[int]) -> Sequence[bytes]:
        """`Row.masks` for the next token, and after each drafted one while they are allowed."""
        return ()

    def sampled(self, sample: Sample) -> bool:
        """Take a token that is no stop token, and say whether to go on."""
        return True

    def shifted(self) -> Prompt | None:
        """The context is full: a shorter prompt for the reply to go on from, if there is one."""
        return None

    def finished(self, finish: Finish) -> int:
        """Called once. Returns how many of the sampled tokens belong to the reply."""
        return 0


@dataclass(eq=False)
class Job:
    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 1
    listener: Listener = field(default_factory=Listener)
    stop_tokens: Set[int] = frozenset()
    idle: bool = False  # runs only while nothing else does
    cancelled: bool = False  # any thread may set this
    # The scheduler writes the rest.
    reply: list[int] = field(default_factory=list)
    match: Match | None = None  # what the cache offered when the job first ran
    computed: int = 0  # how far it had come when it last paused or shifted
    recomputed: int = 0  # tokens that it had to compute again after that
    restored: int = 0  # tokens that came from the archive
    drafted: int = 0
    accepted: int = 0
