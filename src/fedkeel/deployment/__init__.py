"""Sites and their coordinator on Flower, which here only carries the bytes of `fedkeel.transports.sites`."""
