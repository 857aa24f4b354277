"""tld measured beside its peers. `python -m benchmarks` runs each module that has a `measure`."""
