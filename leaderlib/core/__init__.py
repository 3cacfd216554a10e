"""Sessions, leases and acquisition: the policy that every recipe and backend shares."""
