"""How much memory the records of a request take, for the caches that keep them."""

import pickle
from typing import Any

# A small integer or a short tuple is 2 to 5 bytes of pickle, and 30 to 70 as an object.
_BYTES_PER_PICKLED_BYTE = 16


def footprint(*records: Any) -> int:
    """Estimate the bytes that picklable records take, erring high on long strings. Pickling visits
    every part, so no option or label is overlooked, and it takes microseconds for a usual call."""
    return _BYTES_PER_PICKLED_BYTE * len(pickle.dumps(records))
