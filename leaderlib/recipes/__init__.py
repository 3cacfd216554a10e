"""What users build with: locks, singletons, electors, groups, scheduled jobs and partitions, each written once."""
