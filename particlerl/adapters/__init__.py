"""Stand-ins for the resampling code of other libraries: `particles`, `filterpy` and `pyro`."""
