"""Documents as plain text: splitting them, joining them again, and checking their rewrites."""
