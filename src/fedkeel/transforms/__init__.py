"""What is done to uploads between a client and the server. A new transform is one file here."""
