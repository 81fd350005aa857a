"""The folder of one domain and tokenizer. Nothing in it is ever changed, only added or removed."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..config.sections import Cache
from ..errors import RedraftError, listing, wrap_errors
from ..storage.files import Location, locate
from .versions import FORMAT, Limits, NewerFormat, PinnedVersion, SegmentEntry, StoredFile, UnusableCache, Version

_VERSION = re.compile(r"(\d{8})\.json")
_PIN = re.compile(r"([0-9a-f]{32})\.json")
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")
_MAX_LINEAGE = 256  # the ancestors that a version lists


class Store:
    """Reads and writes the folder's versions, segments and pins. `tokenizer` is the tokenizer's fingerprint."""

    def __init__(self, settings: Cache, tokenizer: str) -> None:
        assert settings.url is not None
        self.settings = settings
        self.tokenizer = tokenizer
        self._domain = locate(settings.url).join(settings.domain)
        self.root = self._domain.join(tokenizer)
        self.segments = self.root.join("segments")
        self._versions = self.root.join("versions")
        self._pins = self.root.join("pins")

    def numbers(self) -> list[int]:
        """The numbers of the stored versions, in ascending order."""
        with reading(self.root):
            matches = [_VERSION.fullmatch(name) for name in self._versions.names()]
        return sorted(int(match[1]) for match in matches if match)

    def version_file(self, number: int) -> Location:
        return self._versions.join(f"{number:08d}.json")

    def read(self, number: int) -> Version | None:
        file = self.version_file(number)
        with reading(file):
            try:
                data = file.read()
            except FileNotFoundError:
                return None
        version = Version.from_bytes(data, file.url)
        if version.tokenizer != self.tokenizer:
            raise UnusableCache(f"{file.url} is a cache for another tokenizer. Move it away, or use another domain.")
        if version.number != number:
            raise UnusableCache(f"{file.url} is a copy of version {version.number}. Move it away.")
        return version

    def newest(self) -> Version | None:
        # A listed version may be pruned before it is read, but only once there is a newer one.
        tried = 0
        while True:
            numbers = self.numbers()
            if not numbers or numbers[-1] == tried:
                return None
            tried = numbers[-1]
            if version := self.read(tried):
                return version

    def chosen(self) -> Version | None:
        """The version that `cache.version` asks for; None for a domain that has no cache yet."""
        asked = self.settings.version
        if asked == "latest":
            return self.newest()
        version = self.read(asked)
        if version is None:
            known = listing(map(str, self.numbers())) or "none"
            raise UnusableCache(f"{self.version_file(asked).url} doesn't exist. The versions are: {known}.")
        return version

    def limits(self, base: Version | None) -> Limits:
        """The limits of `base`, but for those that the job sets. A job's defaults must not shrink a domain's cache."""
        stated = self.settings.model_dump(include=set(Limits.model_fields), exclude_unset=base is not None)
        inherited = base.limits.model_dump() if base else {}
        return Limits(**(inherited | stated))

    def other_tokenizers(self) -> list[str]:
        """The URLs of the domain's caches for other tokenizers."""
        with reading(self._domain):
            names = [name for name in self._domain.names() if _FINGERPRINT.fullmatch(name) and name != self.tokenizer]
        return [self._domain.join(name).url for name in sorted(names)]

    def pinned(self, version: Version) -> PinnedVersion:
        return PinnedVersion(self.segments.url, version)

    def put(self, data: bytes | bytearray, suffix: str) -> StoredFile:
        """Write a file under a new name in the segments' folder."""
        file = StoredFile(name=f"{uuid.uuid4().hex}.{suffix}", size=len(data), sha256=hashlib.sha256(data).hexdigest())
        with writing(self.segments):
            self.segments.join(file.name).publish(data)
        return file

    def create(
        self,
        after: int,
        lineage: Sequence[str],
        segments: Sequence[SegmentEntry],
        left_out: Sequence[str],
        limits: Limits,
        note: str,
    ) -> Version | None:
        """Publish the version after `after`. None if someone else was first."""
        version = Version(
            number=after + 1,
            tokenizer=self.tokenizer,
            created_at=time.time(),
            note=note,
            segments=tuple(segments),
            limits=limits,
            left_out=tuple(sorted(left_out)),
            lineage=(uuid.uuid4().hex, *lineage[:_MAX_LINEAGE]),
        )
        file = self.version_file(version.number)
        with writing(file):
            try:
                file.publish(version.to_bytes(), exclusive=True)
            except Exception:
                # Each kind of storage reports a lost race differently, and a retried request may collide with itself.
                stored = self.read(version.number)
                if stored is None:
                    raise
                if stored != version:
                    return None
            # The number may have been free only because its version was pruned while we worked.
            newest = self.newest()
            if newest and version.lineage[0] not in newest.lineage:
                file.remove()
                return None
        return version

    def pin(self, holder: str, number: int, output: str | None) -> None:
        """Keep a version from being pruned. `output` is the holder's folder, or None for a cache command."""
        values = {"format": FORMAT, "version": number, "output": output, "pinned_at": time.time()}
        with writing(self._pins):
            self._pins.join(f"{holder}.json").publish(json.dumps(values).encode())

    def unpin(self, holder: str) -> None:
        with writing(self._pins):
            self._pins.join(f"{holder}.json").remove()

    def pins(self) -> dict[str, dict[str, Any]]:
        """Every pin, by its holder."""
        with reading(self._pins):
            matches = [_PIN.fullmatch(name) for name in self._pins.names()]
        pins = {match[1]: self.pin_of(match[1]) for match in matches if match}
        return {holder: pin for holder, pin in pins.items() if pin}

    def pin_of(self, holder: str) -> dict[str, Any] | None:
        file = self._pins.join(f"{holder}.json")
        with reading(file):
            try:
                pin = json.loads(file.read())
            except FileNotFoundError:
                return None
            except ValueError:
                raise UnusableCache(f"The pin {file.url} is damaged: it is cut short or altered. Delete it.") from None
            if pin["format"] > FORMAT:
                raise NewerFormat(f"{file.url} has format {pin['format']}. Upgrade Redraft.")
            return {key: pin[key] for key in ("version", "output", "pinned_at")}

    @contextmanager
    def temporary_pin(self, number: int | None) -> Iterator[None]:
        """Keep a version, if there is one, from being pruned during the block."""
        holder = uuid.uuid4().hex
        if number:
            self.pin(holder, number, None)
        try:
            yield
        finally:
            if number:
                self.unpin(holder)


def reading(place: Location) -> AbstractContextManager[None]:
    return wrap_errors(UnusableCache, f"read the cache at {place.url}")


def writing(place: Location) -> AbstractContextManager[None]:
    return wrap_errors(RedraftError, f"write to the cache at {place.url}")
