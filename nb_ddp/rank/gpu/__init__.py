"""What a rank needs only on GPUs, where the host runs ahead of the device."""
