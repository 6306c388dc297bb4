"""The functions of `planning`, as machine code. Start-up need not import their source."""

from functools import partial

from einfold.native.functions import compiled_by_name

_compiled = partial(compiled_by_name, "einfold.executor.cpu.planning")
summary_of = _compiled("summary_of")
program_of = _compiled("program_of")
direct_plan_of = _compiled("direct_plan_of")
network_of = _compiled("network_of")

# A network of many operands then need not wait for its search.
direct_plan_of.then_build("einfold.planner.order.entries")
