"""Changes the user's code for as long as one cell runs, where no hook could serve."""
