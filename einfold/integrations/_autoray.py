"""What cotengra asks of a backend besides contractions.

It looks these up as `einfold.max` and so on. einfold has no arrays of its own, so each goes to the
library that its argument belongs to.
"""

from functools import partial
from typing import Any

from autoray import do

abs = partial(do, "abs")
log10 = partial(do, "log10")
max = partial(do, "max")


def array(operand: Any) -> Any:
    return operand
