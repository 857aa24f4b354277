"""What the editor has declared that it can do."""

from dataclasses import dataclass, field
from typing import Any

from lsprotocol import types


@dataclass
class Abilities:
    declared: types.ClientCapabilities = field(default_factory=types.ClientCapabilities)

    def has(self, path: str) -> bool:
        """A path such as `window.work_done_progress`."""
        return bool(self._at(path))

    @property
    def hovers_in_markdown(self) -> bool:
        """Formats come in the order of preference. An editor that names none has had Markdown."""
        formats = self._at("text_document.hover.content_format")
        return not formats or formats[0] == types.MarkupKind.Markdown

    def _at(self, path: str) -> Any:
        found: Any = self.declared
        for name in path.split("."):
            found = getattr(found, name, None)
        return found
