"""Text, pictures and notebook output, from result objects alone."""
