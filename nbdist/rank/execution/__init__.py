"""Running the user's cells, functions and scripts, with their variables, output and prompts."""
