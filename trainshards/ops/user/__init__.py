"""Steps that run a user's function, and keep the account of what it does to each record."""
