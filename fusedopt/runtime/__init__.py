"""The execution of a step: tracing the rule, grouping parameters into buckets, clipping and launching."""
