"""The kernels that plan a step: its work lists, and the prefixes that its requests share."""
