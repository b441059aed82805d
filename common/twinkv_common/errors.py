"""The errors that a user is meant to read."""


class StartupError(Exception):
    """The server cannot start. The message is one line with the cause and the fix."""


class ArchitectureError(StartupError):
    """The engines have no code of their own for this model. MLX may still serve it."""


class RequestError(Exception):
    """A request is refused before any compute. `field` names the part at fault."""

    status = 400

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class RefusedError(RequestError):
    """For who sent it, or its size, or the server's load: an HTTP status says which."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ContextOverflowError(RequestError):
    """The prompt leaves no room for a reply. Each API words this in its own way."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"a prompt of {tokens} tokens leaves no room in a context of {limit}")
        self.tokens = tokens
        self.limit = limit
