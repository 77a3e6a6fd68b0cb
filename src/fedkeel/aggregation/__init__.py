"""What happens to uploads between the clients that make them and the server step."""
