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
_LINEAGE = 256


class Store:
    def __init__(self, settings: Cache, tokenizer: str) -> None:
        assert settings.url is not None
        self.settings, self.tokenizer = settings, tokenizer
        self._domain = locate(settings.url).join(settings.domain)
        self.root = self._domain.join(tokenizer)
        self.segments = self.root.join("segments")
        self._versions, self._pins = self.root.join("versions"), self.root.join("pins")

    def numbers(self) -> list[int]:
        with reaching(self.root):
            return sorted(int(match[1]) for name in self._versions.names() if (match := _VERSION.fullmatch(name)))

    def version_file(self, number: int) -> Location:
        return self._versions.join(f"{number:08d}.json")

    def read(self, number: int) -> Version | None:
        file = self.version_file(number)
        with reaching(file):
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
        while (numbers := self.numbers()) and numbers[-1] != tried:
            if version := self.read(tried := numbers[-1]):
                return version
        return None

    def chosen(self) -> Version | None:
        """The version that `cache.version` asks for; None for a domain that has no cache yet."""
        asked = self.settings.version
        version = self.newest() if asked == "latest" else self.read(asked)
        if version is None and asked != "latest":
            known = listing(map(str, self.numbers())) or "none"
            raise UnusableCache(f"{self.version_file(asked).url} doesn't exist. The versions are: {known}.")
        return version

    def limits(self, base: Version | None) -> Limits:
        """They belong to the domain: a job that states none must not shrink its cache to the defaults."""
        stated = self.settings.model_dump(include=set(Limits.model_fields), exclude_unset=base is not None)
        return Limits(**(base.limits.model_dump() if base else {}) | stated)

    def other_tokenizers(self) -> list[str]:
        with reaching(self._domain):
            names = [name for name in self._domain.names() if _FINGERPRINT.fullmatch(name) and name != self.tokenizer]
        return [self._domain.join(name).url for name in sorted(names)]

    def pinned(self, version: Version) -> PinnedVersion:
        return PinnedVersion(self.segments.url, version)

    def put(self, data: bytes | bytearray, suffix: str) -> StoredFile:
        file = StoredFile(name=f"{uuid.uuid4().hex}.{suffix}", size=len(data), sha256=hashlib.sha256(data).hexdigest())
        with writing(self.segments):
            self.segments.join(file.name).publish(data)
        return file

    def create(
        self, after: int, lineage: Sequence[str], segments: Sequence[SegmentEntry], left_out: Sequence[str],
        limits: Limits, note: str,
    ) -> Version | None:  # fmt: skip
        """Publish the version after `after`. None if someone else was first."""
        version = Version(
            number=after + 1,
            tokenizer=self.tokenizer,
            created_at=time.time(),
            note=note,
            segments=tuple(segments),
            limits=limits,
            left_out=tuple(sorted(left_out)),
            lineage=(uuid.uuid4().hex, *lineage[:_LINEAGE]),
        )
        file = self.version_file(version.number)
        with writing(file):
            try:
                file.publish(version.to_bytes(), exclusive=True)
            except Exception:
                # Stores word a lost race differently, and a retried request may have collided with itself.
                if (stored := self.read(version.number)) is None:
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
        with reaching(self._pins):
            holders = [match[1] for name in self._pins.names() if (match := _PIN.fullmatch(name))]
        return {holder: pin for holder in holders if (pin := self.pin_of(holder))}

    def pin_of(self, holder: str) -> dict[str, Any] | None:
        file = self._pins.join(f"{holder}.json")
        with reaching(file):
            try:
                pin = json.loads(file.read())
            except FileNotFoundError:
                return None
            if pin["format"] > FORMAT:
                raise NewerFormat(f"{file.url} has format {pin['format']}. Upgrade Redraft.")
            return {key: pin[key] for key in ("version", "output", "pinned_at")}

    @contextmanager
    def holding(self, number: int | None) -> Iterator[None]:
        holder = uuid.uuid4().hex
        if number:
            self.pin(holder, number, None)
        try:
            yield
        finally:
            if number:
                self.unpin(holder)


def reaching(place: Location) -> AbstractContextManager[None]:
    return wrap_errors(UnusableCache, f"read the cache at {place.url}")


def writing(place: Location) -> AbstractContextManager[None]:
    return wrap_errors(RedraftError, f"write to the cache at {place.url}")
