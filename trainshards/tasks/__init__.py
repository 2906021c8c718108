"""What belongs to one recipe: the shapes of its input, and the rows that it makes."""
