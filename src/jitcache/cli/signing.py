"""`--sign`, with which a user vouches for entries that someone else may have built."""

from typing import Any

import click

from jitcache.artifacts import stores
from jitcache.cache.entry import Entry
from jitcache.cache.store import Hit
from jitcache.cli import entries
from jitcache.cli.output import say, table
from jitcache.errors import ArgumentError
from jitcache.wording import plural

sign_option = click.option("--sign", is_flag=True, help="Sign every entry with JITCACHE_SIGNING_KEY, whoever built it.")


class Signer:
    """Signs the entries that pass through it, if `--sign` was given, and remembers which they were."""

    def __init__(self, is_asked: bool) -> None:
        self._store, self._is_asked = stores.current(), is_asked
        if is_asked and not (self._store.keyring and self._store.keyring.signs):
            raise ArgumentError("--sign needs JITCACHE_SIGNING_KEY.")
        self.signed: list[dict[str, Any]] = []

    def sign(self, hit: Hit) -> Entry:
        if not self._is_asked or self._store.has_signed(hit.entry):
            return hit.entry
        self.signed.append(entries.summary(hit))
        return self._store.sign(hit.entry)

    def report(self) -> None:
        if self.signed:
            say(f"Signed {plural(len(self.signed), 'entry', 'entries')} that this key had not signed:")
            table(entries.rows(self.signed))
