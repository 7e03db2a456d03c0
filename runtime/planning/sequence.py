from dataclasses import dataclass, field

from .plan import Draw


@dataclass(slots=True, eq=False)
class Sequence:
    """One row's progress, as three counters: exact <= computed <= known."""

    tokens: list[int]  # the prompt, then what has come back from the device
    limit: int  # it ends on knowing this many tokens
    draw: Draw
    prompt: int = field(init=False)
    known: int = field(init=False)  # tokens, one still on the device included
    computed: int = 0  # tokens whose keys and values are cached
    exact: int = 0  # tokens whose keys and values are what dense attention would have written
    summarized: int = 0  # blocks whose summaries are up to date
    seat: int | None = None
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its first whole pages
    published: int = 0  # pages offered to the prefix cache
    rank: tuple[int, ...] = ()  # lower ranks are admitted first
    was_preempted: bool = False

    def __post_init__(self) -> None:
        self.prompt = self.known = len(self.tokens)
