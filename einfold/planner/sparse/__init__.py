"""Planning for networks with sparse operands: `order` finds the steps, and `loops` lowers one."""
