"""`doctor`: a report on the machine, and the self-test."""
