"""`torch-modcache selftest`, which tries the package on the user's own hardware."""
