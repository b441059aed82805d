"""How many tokens a conversation has. A huge one takes seconds and gigabytes to tokenise."""

from .conversation import Conversation
from .renderer import Renderer

# Text has three or four bytes to a token, so a prompt that fits seldom counts as large.
_LARGE_BYTES_PER_TOKEN = 6
_LEAST_LARGE_BYTES = 1 << 16


class Measure:
    """Sizes conversations against a context. It renders, so it belongs on the thread pool."""

    def __init__(self, renderer: Renderer, ctx: int) -> None:
        self.ctx = ctx
        self._renderer = renderer

    def count(self, conversation: Conversation) -> int:
        """The exact number of tokens. An oversized conversation should never come this far."""
        return len(self._renderer.render(conversation) or ())

    def is_large(self, conversation: Conversation) -> bool:
        """Whether it may be oversized. Any other is cheap to count."""
        least = max(_LARGE_BYTES_PER_TOKEN * self.ctx, _LEAST_LARGE_BYTES)
        return conversation.nbytes >= least

    def estimate_if_oversized(self, conversation: Conversation) -> int | None:
        """The likely tokens of a large conversation of over twice the context, or else None."""
        if not self.is_large(conversation):
            return None
        return self._renderer.estimate_if_oversized(conversation, self.ctx)
