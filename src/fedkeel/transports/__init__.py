"""The ways in which a server reaches its clients. A new one is one file here."""
