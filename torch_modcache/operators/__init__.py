"""The operators and number formats that graphs hold beside torch's own."""
