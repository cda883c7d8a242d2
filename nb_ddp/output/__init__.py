"""What ranks print, display and log, and the records that views read."""
