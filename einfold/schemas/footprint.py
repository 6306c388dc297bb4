"""How much memory the records of a request take, for the caches that keep them."""

import pickle
from typing import Any

# A small integer or a short tuple is 2 to 5 bytes of pickle, and 30 to 70 as an object.
_BYTES_PER_PICKLED_BYTE = 16


def footprint(*records: Any) -> int:
    """An estimate in bytes, which errs high on long strings. Pickling visits every part in C, so
    no option or label can be overlooked, and it takes microseconds for an ordinary call."""
    return _BYTES_PER_PICKLED_BYTE * len(pickle.dumps(records))
