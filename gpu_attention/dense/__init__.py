"""What every token passes through: dense products, norms and hyper-connections."""
