"""The same workloads in each framework. Each module runs in an environment of its own."""
