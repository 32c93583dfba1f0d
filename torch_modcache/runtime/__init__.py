"""Two names that users' pickles and installed entry points refer to. Nothing else lives here."""
