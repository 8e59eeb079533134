"""keysift's benchmarks, which `keysift bench` runs: workloads, peers and reports. None of it is public API."""
