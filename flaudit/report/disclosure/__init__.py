"""A bundle: what one accused client is shown of the case. Its page says nothing that its record does not."""
