"""The entry of the `kohaku-ir` command. It imports nothing until it can answer Ctrl-C."""


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, by default that of this process, and give its exit code."""
    try:
        if arguments is None:
            from kohaku_ir.cli.interrupts import handle_interrupts

            handle_interrupts()
        from kohaku_ir.cli.app import run_command

        return run_command(arguments)
    except KeyboardInterrupt:
        return 130
