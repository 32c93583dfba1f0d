"""What a wrapper has done, as plain data, text and HTML."""
