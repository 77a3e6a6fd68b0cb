"""Real devices, which ask for requests and bring their replies when they like."""
