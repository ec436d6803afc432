"""The pieces that an agent is made of say what they save."""

from typing import Any, ClassVar


class Part:
    """A piece of an agent. The attributes named in ``saved`` go into the model's file, and nothing else does."""

    saved: ClassVar[tuple[str, ...]] = ()

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def restore(self, state: dict[str, Any]) -> None:
        """What ``state`` lacks keeps the value that it has in a new agent."""
        vars(self).update({name: state[name] for name in self.saved if name in state})
