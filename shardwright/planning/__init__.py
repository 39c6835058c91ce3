"""What a recipe will cost in memory and disk, known from the config alone."""
