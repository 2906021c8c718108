"""What every layer shares: the chunk, its columns, ragged arrays, options and errors."""
