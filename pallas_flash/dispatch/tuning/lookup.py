"""From the tuning file to the config of one pass."""

import functools
import json
import os
import warnings
from collections.abc import Callable

from pallas_flash.core.config import BUILT_IN, Config, Key, Options, Tuning, completed
from pallas_flash.core.problem import Problem
from pallas_flash.dispatch import loading
from pallas_flash.dispatch.tuning import file, keys


def load(device: str) -> Tuning:
    """The file's winners for a device. It is parsed, and warned of, once for each time that it changes."""
    if (path := file.location()) is None:
        return Tuning()
    state = file.state(path)
    # Someone who has never tuned need not hear that there is no file.
    return Tuning() if state is None and file.VARIABLE not in os.environ else _load(path, state, device)


def forget() -> None:
    """For after a write, which a file system with coarse times might not show."""
    _load.cache_clear()


def find(backend: str, pass_name: str, problem: Problem, options: Options) -> Config | None:
    """The winner for one device's share of a pass, unless the user's own config speaks of that pass."""
    if not options.tuning.winners or keys.fields_of(options.config, pass_name):
        return None
    verify = lambda config: loading.configure(backend, problem, options._replace(config=config))
    return stored_for(keys.key_of(backend, pass_name, problem, options), options.tuning, verify)


def among(key: Key, tuning: Tuning, choices: Callable[[], list[Config]]) -> Config | None:
    """The winner for a kernel that has a list of tiles."""

    def verify(config: Config) -> None:
        if config not in (BUILT_IN, *choices()):
            raise ValueError("its kernel has no such tiles")

    return stored_for(key, tuning, verify)


def stored_for(key: Key, tuning: Tuning, verify: Callable[[Config], object]) -> Config | None:
    """`verify` raises ValueError for a config that cannot be used."""
    if (stored := dict(tuning.winners).get(key)) is None:
        return None
    try:
        verify(config := _parse(stored, key.pass_name))
    except (TypeError, ValueError) as error:
        _warn(
            f"The tuning file {tuning.path} has the config {stored} for the {key.pass_name} pass of "
            f"{key.call}, which this release cannot use: {str(error).removesuffix('.')}."
        )
        return None
    return config


def tuned(backend: str, pass_name: str, problem: Problem, options: Options) -> Options:
    """`options`, with the winner in its config if there is one."""
    winner = find(backend, pass_name, problem, options)
    return options if winner is None else options._replace(config=completed(options.config, winner))


@functools.lru_cache(maxsize=16)
def _load(path: str, state: object, device: str) -> Tuning:
    try:
        entries = file.read(path)["entries"]
    except file.UnusableFileError as error:
        _warn(str(error))
        return Tuning()
    if state is None:
        _warn(f"The tuning file {path}, which {file.VARIABLE} names, does not exist until `tune` writes it.")
    winners = {file.key_of(x): keys.canonical(x["config"]) for x in entries if x["device"] == device}
    if entries and not winners:
        others = ", ".join(sorted({entry["device"] for entry in entries}))
        _warn(f"The tuning file {path} was made on {others}, and has nothing for {device}.")
    return Tuning(path, frozenset(winners.items())) if winners else Tuning()


def _parse(stored: str, pass_name: str) -> Config:
    fields = json.loads(stored)
    if unknown := sorted(fields.keys() - keys.FIELDS[pass_name]):
        raise ValueError(f"it knows no field {unknown[0]} of that pass")
    return Config(**fields)


def _warn(finding: str) -> None:
    advice = f"Set {file.VARIABLE} to another file, or to an empty string for none."
    warnings.warn(f"{finding} pallas_flash uses its built-in table instead. {advice}", stacklevel=1)
