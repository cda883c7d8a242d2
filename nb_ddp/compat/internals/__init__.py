"""torch's private interfaces. Each function declares what is lost without them: see private.py."""
