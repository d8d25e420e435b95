"""The JSON of the trainer's routes.

msgspec writes the document, because orjson knows neither Structs nor Raw and refuses integers beyond 64 bits.
orjson writes the NumPy arrays in it, because it needs no Python object for each number. Both write NaN as null.
"""

from typing import Any

import msgspec
import orjson


def _from_numpy(value: Any) -> Any:
    if not value.ndim:  # a single number
        return value.item()
    # orjson reads the array's memory directly, and so refuses one that is not contiguous.
    contiguous = value if value.flags.c_contiguous else value.copy()
    return msgspec.Raw(orjson.dumps(contiguous, option=orjson.OPT_SERIALIZE_NUMPY))


encode = msgspec.json.Encoder(enc_hook=_from_numpy).encode
