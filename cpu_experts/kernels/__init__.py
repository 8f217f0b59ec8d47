"""An expert's products: vector routines for each tier, and the job that shares them among threads."""
