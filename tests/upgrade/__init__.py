"""A rolling upgrade: each earlier release and this checkout as one fleet."""
