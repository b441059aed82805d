"""Where the `twinkv` process starts."""

from .signals import exit_at_ctrl_c


def main() -> None:
    exit_at_ctrl_c()
    from . import cli  # only now, so that a Ctrl-C during its imports prints no traceback

    cli.main()
