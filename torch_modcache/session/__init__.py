"""What one wrapper owns, and all of its modules share."""
