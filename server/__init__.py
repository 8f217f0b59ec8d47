"""The HTTP front end: three API dialects over one `Backend`."""
