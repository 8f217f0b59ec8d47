"""`ktlite serve`: starting the server and the scheduler, watching them, and ending them."""
