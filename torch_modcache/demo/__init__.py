"""`torch-modcache demo`: a cold start, a warm start and steady speed, beside eager."""
