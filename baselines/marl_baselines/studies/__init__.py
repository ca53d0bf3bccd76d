"""Many runs: a grid from a file, run on all cores or a cluster, and a report on them."""
