"""The promises that hold for every workload. Those of one recipe are checked in its workload."""
