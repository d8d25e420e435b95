"""The form in which an engine describes its request keys, one row to a key:

    "top_p":      Key(Effect.SAMPLING, Annotated[float, Meta(gt=0, le=1)], stored=True)
    "min_tokens": Key(Effect.TILTS, Annotated[int, Meta(ge=0)], neutral=(0,), stored=True)

Reading a request, checking pins, and a turn's notes and problems all go by these rows.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import msgspec

from gateway.engines.request import Request
from gateway.engines.values import as_bool, as_float, as_int

_SCALARS: dict[Any, Callable[[Any], Any]] = {bool: as_bool, int: as_int, float: as_float}


class Effect(Enum):
    HARMLESS = auto()  # changes no token
    SAMPLING = auto()  # ordinary sampling, or where the turn ends
    PROMPT = auto()  # changes how the messages are rendered
    OVERRIDES_PROMPT = auto()  # the model may see something else than the messages
    HIDES_MODEL = auto()  # chooses an adapter in a way that Pane does not follow
    CONSTRAINS = auto()  # switches a grammar on
    # Under these three, a raw logprob is not the probability with which its token was chosen.
    TILTS = auto()  # shifts the odds, and leaves the choice to the model
    STEERS = auto()  # can dictate any token
    FORCES = auto()  # dictates a few tokens, which the engine's reader may be able to find


class Key(NamedTuple):
    effect: Effect
    type: Any = Any  # with its range, as msgspec takes it
    neutral: tuple[Any, ...] = ()  # the values that have no effect, besides null
    when: Callable[[Request], bool] | None = None  # what else must hold for it to have its effect
    nullable: bool = True
    from_text: bool = True  # whether the engine takes "5" for 5
    skim_as: Any = None  # the type as which the relay reads it, if the relay does
    stored: bool = False  # with the turn, under `sampling`
    for_template: bool = False
    pinnable: bool = True
    translatable: bool = True  # whether a Messages or Responses reply can show what it does

    def read(self, value: Any) -> Any:
        """The value as the engine reads it. One that the engine would refuse stays as it is."""
        base = get_args(self.type)[0] if get_origin(self.type) is Annotated else self.type
        scalar = _SCALARS[base](value) if self.from_text and base in _SCALARS else None
        return value if scalar is None else scalar

    def is_neutral(self, value: Any) -> bool:
        return value is None or self.read(value) in self.neutral

    def fault_in(self, value: Any) -> str | None:
        """Why the engine would refuse this value, if it would."""
        if value is None and self.nullable:
            return None
        try:
            # Lax conversion takes numbers in text inside lists and objects too, as the engine does.
            msgspec.convert(self.read(value), self.type, strict=not isinstance(value, list | dict))
        except msgspec.ValidationError as error:
            return str(error)
        return None


KeyTable = Mapping[str, Key]
