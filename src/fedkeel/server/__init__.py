"""The server's side of a round. It exists once, for every algorithm and transport."""
