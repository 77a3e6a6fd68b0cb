"""Each kind of data that a site can hold, and how the sites agree on its form without showing their rows."""
