"""How much of a cached prefix a job may reuse, and how much memory it reserves."""

from ..model.sizing import Limits
from .job import Job

# Agents ask for replies of 32k tokens and use 200, so memory is reserved a little at a time.
_REPLY_MARGIN = 128


def reusable_length(limits: Limits, length: int) -> int:
    """Deterministic mode reuses only whole chunks, so that each token is computed in one shape."""
    if limits.deterministic:
        return length - length % limits.chunk
    return length


def capacity_for(limits: Limits, job: Job, length: int) -> int:
    """The tokens to reserve for a job whose prompt and reply have come to `length`."""
    longest = min(len(job.prompt.tokens) + job.max_tokens, limits.ctx)
    if limits.deterministic:  # a preempted reply would be computed again, with other rounding
        return longest
    return min(length + _REPLY_MARGIN, longest)
