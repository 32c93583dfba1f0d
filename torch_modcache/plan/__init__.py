"""The plain data that is cached and packed, and its interpreter."""
