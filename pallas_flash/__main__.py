"""The command line: `python -m pallas_flash <command>`."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pallas_flash.dispatch import loading
from pallas_flash.dispatch.tuning import keys
from pallas_flash.tools.check import command as check
from pallas_flash.tools.tune import command, shapes
from pallas_flash.tools.tune.subjects import searches_for


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_flash")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)
    _add_check(commands)
    _add_tune(commands)
    options = parser.parse_args(arguments)
    return 0 if options.run(options) else 1


def _add_check(commands: Any) -> None:
    summary = "describe this machine, and test each backend that it supports"
    checking = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    _add_timeout(checking, "a backend", check.TIME_LIMIT)
    checking.set_defaults(run=lambda options: check.run(options.timeout))


def _add_tune(commands: Any) -> None:
    summary = "find the fastest tiles for some shapes on this device, and store them for later runs"
    tuning = commands.add_parser("tune", help=summary, description=summary, allow_abbrev=False)
    tuning.add_argument(
        "shapes",
        type=argument_type(shapes.parse),
        nargs="+",
        metavar="SHAPE",
        help=f"such as length=4096,heads=16,head_dim=128,causal=true. Fields: {', '.join(shapes.READERS)}",
    )
    tuning.add_argument("--only", choices=keys.PASSES, help="search one pass (default: both)")
    tuning.add_argument(
        "--implementation",
        choices=("pallas", *loading.BACKENDS),
        help="the backend (default: the one that a call takes here)",
    )
    tuning.add_argument(
        "--jobs",
        type=argument_type(shapes.read_count),
        default=min(command.JOBS, os.cpu_count() or 1),
        help="how many processes compile at once (default: %(default)s)",
    )
    _add_timeout(tuning, "a running candidate", command.TIME_LIMIT)
    tuning.set_defaults(run=functools.partial(_tune, tuning))


def _add_timeout(parser: argparse.ArgumentParser, subject: str, default: float) -> None:
    seconds = argument_type(lambda text: shapes.read_number(text, "number of seconds"))
    meaning = f"after which {subject} counts as hung (default: %(default)s)"
    parser.add_argument("--timeout", type=seconds, default=default, metavar="SECONDS", help=meaning)


def _tune(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    passes = [options.only] if options.only else keys.PASSES
    try:
        tasks = [
            command.Task(shape, name, options.implementation)
            for shape in dict.fromkeys(options.shapes)
            for name in searches_for(passes, has_cache=bool(shape.cache), forward_mode=shape.forward_mode)
        ]
    except ValueError as error:
        parser.error(str(error))
    # Forward searches have more candidates, and the longest should start first.
    return command.run(sorted(tasks, key=lambda x: x.pass_name != "forward"), options.jobs, options.timeout)


def argument_type[T](read: Callable[[str], T]) -> Callable[[str], T]:
    """Lets the reader's own message through, which argparse would replace."""

    def checked(text: str) -> T:
        try:
            return read(text)
        except (ValueError, TypeError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


if __name__ == "__main__":
    sys.exit(main())
